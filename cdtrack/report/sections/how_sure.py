"""How far the findings about a task can be trusted."""

from collections import defaultdict
from dataclasses import replace

from cdtrack.report import findings
from cdtrack.report.findings import NAME
from cdtrack.report.parts import Column, Note, Part, Section, Table
from cdtrack.report.snapshot import Row, StudyScope
from cdtrack.report.words import count, percent, some, whole

VERDICTS = f"""
    SELECT task, model, what, {NAME} AS site_name,
           CASE WHEN what = 'behaviour' THEN task
                ELSE concat_ws(', ', {NAME}, nullif(positions, 'target') || ' positions', 'K = ' || series_k, method, 'seed ' || nullif(seed, 0),
                               CASE WHEN sign < 0 THEN 'against the behaviour' END)
           END AS name,
           CASE WHEN verdict = 'from_start' AND checkpoints = 1 THEN 'present' ELSE replace(verdict, '_', ' ') END AS verdict,
           cdtrack.moment(step, checkpoint) AS onset,
           nullif(concat_ws(', ', 'after ' || cdtrack.moment(step_low, checkpoint_low), 'by ' || cdtrack.moment(step_high, checkpoint_high)), '') AS interval,
           checkpoints, reason
    FROM (
        SELECT *, row_number() OVER (PARTITION BY task, model, what ORDER BY verdict = 'absent', rise DESC NULLS LAST, layer, head, series_id) AS place
        FROM cdtrack.timeline_at({{study}}, {{min_accuracy}})
    ) AS judged
    LEFT JOIN (SELECT series_id, positions, series_k FROM cdtrack.series_axes) AS axes USING (series_id)
    WHERE place <= 6 AND (what <> 'component' OR verdict <> 'absent')
    ORDER BY task, model, array_position(ARRAY['behaviour', 'component', 'concepts', 'transfer'], what), place
"""

CONTROLS = f"""
    SELECT task, model, concat_ws(', ', {NAME}, nullif(positions, 'target') || ' positions', 'K = ' || series_k, method) AS name,
           count(*) FILTER (WHERE is_done) AS done, count(*) AS cells, max(faithfulness) AS faithfulness
    FROM (
        SELECT task, model, layer, split_part(site, ' ', 1) AS site, nullif(split_part(site, ' ', 2), '') AS head, positions, series_k,
               method, is_done, faithfulness
        FROM cdtrack.transfer_controls WHERE {{scope}} AND task IS NOT NULL
    ) AS controls
    GROUP BY task, model, name
    ORDER BY task, model, name
"""

WARNINGS = """
    SELECT task, model, message
    FROM cdtrack.study_warnings
    WHERE {scope} AND task IS NOT NULL AND kind <> 'no_effect'
    GROUP BY task, model, kind, message
    ORDER BY kind IN ('retracted', 'leak') DESC, task, model, kind, message
"""

_OPEN = {"unsure": "Unsure", "incomplete": "Waiting for cells"}
_KINDS = {
    "behaviour": "whether it has",
    "component": "the effect of",
    "concepts": "the concepts of",
    "transfer": "whether concepts came first in",
}


def build(scope: StudyScope) -> list[Part]:
    verdicts, doubts = (
        scope.query(VERDICTS, min_accuracy=scope.thresholds.min_accuracy),
        scope.query(WARNINGS),
    )
    of_runs = findings.answers(
        scope,
        "runs",
        otherwise="This is one training run, so the intervals do not show how far another run would differ. To see that, give “cdtrack trace” several runs, or list them in the study file with “replicate_of”.",
    )
    own = defaultdict(list)
    for row in verdicts.rows:
        own[row["task"], row["model"]].append(row)
    return [
        *(
            replace(said, text="\n".join([*_settled(own[said.task, said.model]), said.text]))
            for said in of_runs
        ),
        *(
            Note(f"{row['model']}: {row['message']}", doubts, True, row["task"], row["model"])
            for row in doubts.rows
        ),
        Table(
            "Each verdict",
            verdicts,
            [
                Column("what", "Kind"),
                Column("name", "Of"),
                Column("verdict", "Verdict"),
                Column("onset", "At"),
                Column("interval", "95% interval"),
                Column("checkpoints", "Checkpoints looked at", whole),
                *[Column("reason", "Why")] * bool(verdicts.values("reason")),
            ],
            "Of each kind, the six that rise most; the view “timeline” has all. An interval is no narrower than the gap between two "
            "checkpoints that were looked at.",
        ),
        Table(
            "Transfer from untrained weights",
            scope.query(CONTROLS),
            [
                Column("name", "Site"),
                Column("faithfulness", "Best faithfulness", percent),
                Column("done", "Cells done", whole),
                Column("cells", "Of", whole),
            ],
            "Transfer fits a linear map, which can read the input through any weights. So it counts only what it gains over these.",
            folded=True,
        ),
    ]


def _settled(verdicts: list[Row]) -> list[str]:
    """How far the rows of a task settle one model's verdicts."""
    if not verdicts:
        return []
    sentence = (
        f"The rows settle {sum(row['verdict'] not in _OPEN for row in verdicts)} of "
        f"{verdicts[0]['model']}'s {count(len(verdicts), 'verdict')} below."
    )
    for verdict, label in _OPEN.items():
        names = defaultdict(list)
        for row in verdicts:
            if row["verdict"] == verdict:
                names[row["what"]].append(row["task" if row["what"] == "behaviour" else "site_name"])
        if clauses := [f"{_KINDS[what]} {some(list(dict.fromkeys(own)), 3)}" for what, own in names.items()]:
            sentence += f" {label}: {'; '.join(clauses)}."
    return [sentence]


SECTION = Section(
    "How sure",
    "Would other rows or other runs say the same?",
    "Intervals come from resampling the task's rows. A thing is “absent” only if it is shown to stay small, and “unsure” "
    "if the rows cannot tell. The verdicts of one model and task allow for how many things were looked at.",
    build,
    per_penalty=False,
)
