-- What 0.1.0 left wrong, as far as the database alone can tell. `cdtrack doctor` looks at the files.

-- Its workers may still be running. They lose their cells, and so can commit nothing more.
WITH returned AS (
    UPDATE cdtrack.cells SET state = 'pending', lease_ends_at = NULL WHERE state = 'running' RETURNING id, attempt
)
UPDATE cdtrack.attempts a SET ended_at = clock_timestamp(), outcome = 'preempted', error = 'The schema was upgraded.'
FROM returned WHERE (a.cell_id, a.attempt) = (returned.id, returned.attempt);

-- These cells give up their hashes, so that enqueueing their study again adds right ones.
WITH retracted AS (
    UPDATE cdtrack.cells c SET identity = 'retracted ' || identity
    FROM cdtrack.attempts a JOIN cdtrack.workers w ON w.id = a.worker_id
    WHERE a.cell_id = c.id AND a.outcome = 'done' AND w.device LIKE 'cuda%' AND c.settings ->> 'precision' <> 'float32'
      AND c.objective IN ('downstream', 'transfer')
    RETURNING c.id
)
INSERT INTO cdtrack.retractions (cell_id, reason)
SELECT id, 'cdtrack 0.1.0 fitted their masks on a GPU with attention in low precision too. Enqueue the study again.'
FROM retracted;

-- Cells that are right but for values without a meaning, which today would be NULL.
WITH documents AS (
    SELECT dataset_id, count(*) AS passages FROM cdtrack.passages WHERE split = 'test' GROUP BY dataset_id, document
), small AS (
    SELECT dataset_id FROM documents GROUP BY dataset_id HAVING sum(passages) ^ 2 < 10 * sum(passages ^ 2)
), measured AS (
    SELECT r.*, c.input_id, c.target_id, c.layer, i.dataset_id
    FROM cdtrack.results r JOIN cdtrack.cells c ON c.id = r.cell_id JOIN cdtrack.inputs i ON i.id = c.input_id
), signs AS (
    -- A site has no TwoNN dimension where under ten of its train activations differ.
    SELECT m.input_id, m.target_id, m.layer,
           bool_or(s.twonn IS NULL AND (m.nmse > 1e6 OR m.kl_mean < 1e-7 AND d.rank <= 1)) AS is_constant,
           bool_or(m.nmse > 1e9) AS is_constant_on_test
    FROM measured m
    JOIN cdtrack.dictionaries d ON d.id = m.target_dictionary_id
    JOIN cdtrack.sites s ON (s.input_id, s.checkpoint_id, s.layer) = (m.input_id, m.target_id, m.layer)
    GROUP BY m.input_id, m.target_id, m.layer
), meaningless AS (
    SELECT cell_id, 'nmse' AS measure, nmse AS value, 'The activation was constant, so its variance was a rounding error.' AS reason
    FROM measured JOIN signs USING (input_id, target_id, layer)
    WHERE is_constant OR is_constant_on_test
    UNION ALL
    SELECT cell_id, value.*, 'The site had no effect above the noise floor.'
    FROM measured JOIN signs USING (input_id, target_id, layer), LATERAL (VALUES
        ('kl_recovered', kl_recovered), ('calibration_kl_recovered', calibration_kl_recovered),
        ('kl_recovered_low', kl_recovered_low), ('kl_recovered_high', kl_recovered_high)
    ) AS value (measure, value)
    WHERE kl_mean < 1e-7 OR is_constant AND kl_mean < 1e-5
    UNION ALL
    SELECT cell_id, value.*, 'The test split had too few documents for an interval.'
    FROM measured JOIN small USING (dataset_id), LATERAL (VALUES
        ('kl_se', kl_se), ('kl_low', kl_low), ('kl_high', kl_high), ('kl_mean_low', kl_mean_low), ('kl_mean_high', kl_mean_high),
        ('kl_recovered_low', kl_recovered_low), ('kl_recovered_high', kl_recovered_high),
        ('shuffle_gap_low', shuffle_gap_low), ('shuffle_gap_high', shuffle_gap_high)
    ) AS value (measure, value)
)
INSERT INTO cdtrack.withdrawn_measures (cell_id, measure, value, reason)
SELECT * FROM meaningless WHERE value IS NOT NULL
ON CONFLICT DO NOTHING;

UPDATE cdtrack.results r SET
{%- for name in ("nmse", "kl_recovered", "calibration_kl_recovered", "kl_se", "kl_low", "kl_high", "kl_mean_low", "kl_mean_high",
                 "kl_recovered_low", "kl_recovered_high", "shuffle_gap_low", "shuffle_gap_high") %}
    {{ name }} = CASE WHEN '{{ name }}' <> ALL(measures) THEN {{ name }} END{{ "," if not loop.last }}
{%- endfor %}
FROM (SELECT cell_id, array_agg(measure) AS measures FROM cdtrack.withdrawn_measures GROUP BY cell_id) AS withdrawn
WHERE withdrawn.cell_id = r.cell_id;

UPDATE cdtrack.dictionaries SET train_nmse = NULL
WHERE id IN (SELECT target_dictionary_id FROM cdtrack.results WHERE nmse IS NULL);
