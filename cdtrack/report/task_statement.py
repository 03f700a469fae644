"""What a study found of one model and task, in one sentence."""

from collections.abc import Sequence

from cdtrack.domain.thresholds import Thresholds
from cdtrack.report.snapshot import Row
from cdtrack.report.words import level, percent


def leading_site(onsets: Sequence[Row]) -> Row:
    """The layer that matters most among those whose concepts carry the behaviour; of its methods, the first."""
    return max(
        onsets,
        key=lambda row: (
            (row["verdict"] or row["transfer_verdict"]) == "onset",
            round(row["site_share"] or 0, 3),
        ),
    )


def sentence(curve: Sequence[Row], onsets: Sequence[Row], thresholds: Thresholds) -> str:
    site, last = leading_site(onsets), curve[-1]
    model, task = site["model"], site["task"]
    if site["behaviour_verdict"] == "incomplete":
        known = sum(point["accuracy"] is not None for point in curve)
        return f"It is not known yet when {model} has {task}: {known} of its {len(curve)} checkpoints are measured."
    score = f"{percent(last['accuracy'])} of {last['n']:,} test prompts"
    if site["behaviour_verdict"] == "never":
        why = (
            "too few to tell from chance"
            if last["accuracy"] >= thresholds.min_accuracy
            else f"where {level(thresholds.min_accuracy)} are needed"
        )
        return f"{model} does not have {task} at {last['checkpoint']}: it is right on {score}, {why}."
    if len(curve) == 1:
        opening = f"{model} has {task} at {last['checkpoint']}, right on {score}"
    elif site["behaviour_previous_checkpoint"] is None:
        opening = f"{model} has {task} from its first checkpoint on, and ends right on {score}"
    else:
        between = f"{site['behaviour_previous_checkpoint']} and {site['behaviour_checkpoint']}"
        opening = f"{model} learns {task} between {between}, and ends right on {score}"
    return f"{opening}; {_of_concepts(site, onsets, thresholds, is_timed=len(curve) > 1)}."


def _of_concepts(site: Row, onsets: Sequence[Row], thresholds: Thresholds, is_timed: bool) -> str:
    verdicts = {row["verdict"] or row["transfer_verdict"] for row in onsets}
    layer, whole = (
        f"layer {site['layer']}",
        "the logit difference" if site["has_foil"] else "the answer's probability",
    )
    accounts = f"accounts for {percent(site['site_share'])} of {whole}"
    if site["verdict"] == "onset":
        since = f" from {site['checkpoint']} on" * is_timed
        kept = (
            f"a mask that selects {site['selected']} of its {site['k']} {site['method']} concepts keeps "
            f"{percent(site['faithfulness'])} of that"
        )
        so_far = "of the layers finished so far, " * ("incomplete" in verdicts)
        return f"{so_far}the concepts of {layer} carry it{since}: {'in the end ' * is_timed}that layer {accounts}, and {kept}"
    if site["verdict"] is None and site["transfer_verdict"] == "onset":
        return f"the concepts of {layer}, which {accounts}, carry it by transfer from {site['transfer_checkpoint']} on"
    if "incomplete" in verdicts:
        return "the masks that will show where it lies are not all done"
    if verdicts == {"no_effect"}:
        return (
            f"no single site of this study clearly accounts for {level(thresholds.min_site_share)} of {whole}"
        )
    remedy = "more concepts or another method" if "never" not in verdicts else "more penalties"
    return (
        f"{layer} {accounts}, but no mask within an occupancy of {level(thresholds.max_occupancy)} keeps "
        f"{level(thresholds.min_faithfulness)} of that, so try {remedy}"
    )
