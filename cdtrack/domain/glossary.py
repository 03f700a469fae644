"""cdtrack's words. The report, the dashboard, `cdtrack explain` and the manual's glossary all read them here."""

import re
from typing import NamedTuple

from cdtrack.domain import objectives


class Term(NamedTuple):
    word: str
    meaning: str
    also: tuple[str, ...] = ()  # other names for it, such as a column's


TERMS = (
    Term("activation", "The vector that one part of a model computes for a token."),
    Term("site", "Where an activation is read and replaced: the output of a layer's MLP, of its attention, of one head or of the whole block."),
    Term("checkpoint", "A model's weights at one moment of its training."),
    Term("concept", "One of K directions of which a site's activation is written as a sum. The direction itself is its atom.", ("atom",)),
    Term("K", "The number of concepts in a dictionary. The table `budgets` and the view `budget_diagnostics` tell how it was chosen.", ("budget", "budget_diagnostics")),
    Term("dictionary", "A site's K concepts at one checkpoint, as one method found them."),
    Term("method", "A way to find a dictionary, such as svd, nmf or a sparse autoencoder."),
    Term("code", "How much of a concept an activation holds: the number that its direction is multiplied by."),
    Term("gate", "A number from 0 (closed) to 1 (open) by which a concept's code is multiplied. Above 0.5, the concept is selected.", ("selected",)),
    Term("mask", "A gate for each concept of a dictionary, or for each component of a model, fitted to keep an objective with few gates open."),
    Term("penalty", "The price λ of an open gate while a mask is fitted. A higher one keeps fewer concepts.", ("λ", "lambda")),
    Term("objective", f"What a mask is fitted to keep: one of {', '.join(objectives.BY_NAME)}."),
    # The word "task" has a meaning of its own, below.
    *(Term(name, f"The objective of keeping {objective.keeps}.") for name, objective in objectives.BY_NAME.items() if name != "task"),
    Term("BOS", "The token that marks the beginning of a text. Whole sentences are scored after it, unless it clearly lowers the run's accuracy, or the task has `bos = false`."),
    Term("cell", "One unit of work, with its result: a task's scores at a checkpoint, a circuit, or one mask of concepts."),
    Term("study", "Models, what they read and the settings, under one name. A study file describes it."),
    Term("grid", "A cell for every checkpoint, layer, method, objective, penalty and seed that a study names."),
    Term("search", "How a task is studied without a grid: finished cells decide which checkpoints, components and K come next."),
    Term("stage", "One of the three parts of a task's study: behaviour, circuit and concepts.", ("stages",)),
    Term("series", "A model of a study with one choice of task, site, positions, K and dtype. Statistics never mix two by accident."),
    Term("calibration", "The examples that masks are fitted on. Dictionaries are fitted on the train split, and all is measured on the test split.", ("split",)),
    Term("occupancy", "The share of concepts that a mask keeps. Soft is the mean gate, and hard the share above 0.5. Of a sparse autoencoder, only concepts that fire count.", ("soft_occupancy", "hard_occupancy")),
    Term("KL", "How far the model's prediction moves when the masked concepts replace the activation: the Kullback-Leibler divergence, in nats. 0 is no change."),
    Term("KL of the mean", "How much a site matters: the KL when its activation is replaced by its average. The column is kl_mean, which is no mean of KLs.", ("kl_mean", "site's effect", "layer's effect")),
    Term("KL recovered", "The share of a site's effect that a mask keeps: 100% if nothing is lost, 0% if the average activation does as well.", ("kl_recovered",)),
    Term("relative KL", "KL over the entropy of the model's own prediction.", ("relative_kl",)),
    Term("ceiling", "KL recovered with all gates open: about the most that a dictionary can give."),
    Term("NMSE", "The share of the activation's variance that the masked concepts miss."),
    Term("onset", "The first checkpoint from which something holds for good. For a task, that is half of a curve's rise; for plain text, that a site's concepts are enough."),
    Term("run", "One training of a model, with its checkpoints. Runs that differ only by chance are replicates.", ("replicate", "replicate_of")),
    Term("seed", "The number that fixes a cell's random choices: its examples, its dictionary and its mask. Another seed fits the same model again; it is no other run."),
    Term("frontier", "The curve of KL against occupancy that several penalties trace out."),
    Term("energy", "A concept's mean squared code. Concepts are numbered by it, largest first."),
    Term("τ", "How sensitive the loss on single examples is to a concept's gate: the mean of the squared gradient.", ("tau",)),
    Term("ω", "How steadily a concept's gate moves the loss one way: the square of the mean gradient.", ("omega",)),
    Term("effect", "Of a concept: what is lost when it alone is ablated. It is a logit difference for a task, and a KL for plain text. Of a component: how far the logit difference falls when it alone is ablated."),
    Term("lineage", "A concept followed through the checkpoints, by how its codes correlate on the same passages."),
    Term("baseline correlation", "How well a concept matches the first checkpoint's. If that is untrained, it shows what unrelated models share anyway.", ("yardstick", "first_correlation")),
    Term("task", "A behaviour, given as prompts that each have a right continuation, the answer, and mostly a wrong one, the foil; or as pairs of sentences.", ("foil",)),
    Term("group", "Rows of a task that are near copies. They stay in one split, and are resampled together."),
    Term("logit difference", "How far the model prefers a task's answer to its foil: the difference of their log-probabilities, over all their tokens. For one row, it is the row's score.", ("logit_diff", "score")),
    Term("forms", "Of a behaviour, a component or concepts: reaches half of its rise, and keeps that. The checkpoint at which it does is its onset.", ("timeline",)),
    Term("control", "A measurement that shows what a result would be anyway, such as transfer from an untrained model or a mask with shuffled gates.", ("controls",)),
    Term("unsure", "The verdict where the data cannot tell. More rows or more test text mostly settle it."),
    Term("site's share", "The part of the logit difference that is lost when a site is ablated.", ("site_share",)),
    Term("faithfulness", "How much of a site's share of a behaviour a mask's concepts bring back by themselves. Of a circuit: how much it keeps of what all components add to the logit difference."),
    Term("necessity", "How much of a site's share of a behaviour goes when only a mask's concepts are ablated."),
    Term("ablate", "To replace an activation by its average, or by what it is on a counterfactual prompt.", ("ablated", "ablation")),
    Term("counterfactual", "A prompt like a row's own, on which the row's answer is no longer right."),
    Term("component", "One attention head or one MLP. Head 9.6 is head 6 of layer 9, both counted from 0."),
    Term("circuit", "A set of components that keeps a behaviour when all others are ablated. The empty circuit keeps only the embeddings."),
    Term("direct effect", "How far the logit difference falls when a component is ablated and no later one reacts.", ("direct_effect", "compensated")),
    Term("attribution", "An estimate of an effect from gradients. It is cheap, and may be far off."),
    Term("induction head", "A head that attends to the token after an earlier copy of the current one, so that the model can continue a repetition.", ("induction_score",)),
    Term("retracted", "Of a result: known to be wrong. It stays readable, and counts in no statistic, verdict or chart."),
    Term("set aside", "Of a result that cannot be computed again: kept by its study, outside its grid and statistics.", ("set_aside_results",)),
    Term("trash", "Where `cdtrack db gc` keeps what no study uses, for some days, before it deletes it for good."),
    Term("worker", "A process of `cdtrack work`, which takes cells from the queue and computes them."),
    Term("lease", "How long a silent worker keeps its cells before others may take them."),
    Term("steering", "In the table study_cells: whether a cell is wanted, paused or cancelled. Setting a concept's code in a model is `cdtrack try --steer`."),
)  # fmt: skip


def find(word: str) -> Term | None:
    return next(
        (term for term in TERMS if word.casefold() in map(str.casefold, (term.word, *term.also))), None
    )


def used_in(text: str) -> list[Term]:
    # The longest first, so that a site's effect is not taken for a concept's.
    names = sorted((name for term in TERMS for name in (term.word, *term.also)), key=len, reverse=True)
    mentions = re.findall(rf"(?<!\w)({'|'.join(map(re.escape, names))})s?(?!\w)", text, re.IGNORECASE)
    used = set(map(find, set(mentions)))
    return [term for term in TERMS if term in used]
