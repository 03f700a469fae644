"""The demo's text: short stories from a small grammar, which a tiny model learns in a few hundred steps."""

import random
from collections.abc import Collection, Iterator

from cdtrack.study.tasks.builtin import NAMES, PEOPLE, PLACES, PREPOSITIONS, THINGS, TRAITS, VERBS

_SENTENCES = 6


def stories(seed: int, unseen: Collection[str]) -> Iterator[str]:
    """Without end. No sentence begins with one of the prompts in `unseen`."""
    draw = random.Random(seed)
    while True:
        kinds = draw.choices((_agreement, _work, _find), (2, 1, 1), k=_SENTENCES)
        sentences = [kind(draw) for kind in kinds]
        yield " ".join(opening + ending for opening, ending in sentences if opening not in unseen)


def _agreement(draw: random.Random) -> tuple[str, str]:
    """The verb goes with the first noun, whatever the number of the second."""
    (subject, other), (*forms, rest) = draw.sample(PEOPLE, 2), draw.choice(VERBS)
    plural, other_plural = draw.choices((0, 1), k=2)
    # Sentences without a second noun teach the nouns' number, and so make the step at which the rest is learnt steadier.
    where = f" {draw.choice(PREPOSITIONS)} the {other}{'s' * other_plural}" * (draw.random() < 0.75)
    return f"The {draw.choice(TRAITS)} {subject}{'s' * plural}{where}", f" {forms[plural]} {rest}."


def _work(draw: random.Random) -> tuple[str, str]:
    """Facts to remember: everyone has one trade and one place of work."""
    who = draw.randrange(len(NAMES))
    return f"{NAMES[who]} works as", f" {PEOPLE[who % len(PEOPLE)]} at the {PLACES[5 * who % len(PLACES)]}."


def _find(draw: random.Random) -> tuple[str, str]:
    """Each place has its own few things."""
    where = draw.randrange(len(PLACES))
    thing = THINGS[3 * where + draw.randrange(3)]
    return f"At the {PLACES[where]}, {draw.choice(NAMES)}", f" found a {thing}."
