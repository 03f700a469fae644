{% set of_rows = ("split", "position", "document", "prompt", "answer", "foil", "suffix") %}
CREATE OR REPLACE VIEW cdtrack.task_scores AS
SELECT study, model, task, checkpoint, checkpoint_rank, step, curve.cell_id, scored.*
FROM cdtrack.behaviour_curves curve
JOIN cdtrack.cells c ON c.id = curve.cell_id
-- The rows as arrays, in the order of the scores. These depend on the input alone, so all checkpoints can share them.
CROSS JOIN LATERAL (
    SELECT {% for column in of_rows %}array_agg({{ column }} ORDER BY split, position) AS {{ column }}{{ ", " if not loop.last }}{% endfor %}
    FROM cdtrack.task_examples e
    JOIN (SELECT id AS input_id, dataset_id FROM cdtrack.inputs) AS i USING (input_id)
    JOIN cdtrack.task_rows USING (dataset_id, split, position)
    JOIN cdtrack.passages USING (dataset_id, split, position)
    WHERE e.input_id = c.input_id AND left_out IS NULL
    HAVING count(*) > 0
) AS used
CROSS JOIN LATERAL (
    SELECT {% for column in of_rows %}unnest(used.{{ column }}) AS {{ column }}, {% endfor %}
           unnest(scores) AS score, unnest(are_right) AS is_right, unnest(probability_diffs) AS probability_diff
    -- If this table were joined in the outer FROM, the planner might make the arrays anew for each checkpoint.
    FROM cdtrack.behaviour_results WHERE cell_id = curve.cell_id
) AS scored
WHERE curve.accuracy IS NOT NULL;

COMMENT ON VIEW cdtrack.task_scores IS 'A row per model, checkpoint and row of a task: its score in the untouched model.';
{% for column in of_rows %}
COMMENT ON COLUMN cdtrack.task_scores.{{ column }} IS 'As in task_prompts{{ ", with seed 0" if loop.index <= 3 }}.';
{% endfor %}
COMMENT ON COLUMN cdtrack.task_scores.score IS 'The log of the answers'' probability, less that of the foils''.';
COMMENT ON COLUMN cdtrack.task_scores.is_right IS 'Whether the likeliest candidate is an answer or, without a foil, greedy decoding gives a whole answer.';
COMMENT ON COLUMN cdtrack.task_scores.probability_diff IS 'The answers'' total probability, less the foils''. NULL for whole sentences.';
