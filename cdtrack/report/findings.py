"""What the sections about tasks share: the sentences of the view `findings`, and the names of what they speak of."""

from collections import defaultdict

from cdtrack.report import overview
from cdtrack.report.parts import Statement
from cdtrack.report.snapshot import StudyScope

SENTENCES = "SELECT * FROM cdtrack.findings_at({study}, {min_accuracy})"

# Of a row with the columns site, layer and head, as the sentences have it.
NAME = """CASE WHEN head IS NOT NULL THEN format('head %s.%s', layer, head)
                ELSE format('layer %s''s %s', layer, CASE site WHEN 'mlp' THEN 'MLP' WHEN 'residual' THEN 'residual stream' ELSE site END) END"""

_UNFINISHED = "This is not settled, since some cells are not done."


def answers(scope: StudyScope, *questions: str, otherwise: str) -> list[Statement]:
    """A statement for each task and model. `otherwise` is for those of which the view says nothing."""
    sentences, progress = (
        scope.query(SENTENCES, min_accuracy=scope.thresholds.min_accuracy),
        overview.progress(scope),
    )
    said = defaultdict(list)
    for row in sentences.rows:
        if row["question"] in questions:
            said[row["task"], row["model"]].append(row["sentence"])
    models, is_of_runs = scope.models(), questions == ("runs",)

    def statement(task: str, model: str) -> Statement:
        # The view tells of several runs under the name of the one that the others are replicates of.
        text = "\n".join(said[task, models[model] if is_of_runs else model])
        # The sentences of When name their model.
        is_named = len(models) > 1 and not is_of_runs and not (text and questions == ("when",))
        text = text or (otherwise if is_of_runs or progress.is_finished(task, model) else _UNFINISHED)
        return Statement(model * is_named, text, sentences, task, model)

    return [statement(task, model) for task in scope.tasks() for model in models]
