CREATE OR REPLACE VIEW cdtrack.cell_results AS
SELECT s.name AS study, g.cell_id, g.model, g.checkpoint, g.layer, g.method, g.objective, g.penalty, g.seed,
       m.kind AS model_kind, m.family, r.parameters, g.step, g.checkpoint_rank, g.layer_rank, r.k,
       r.soft_occupancy, r.hard_occupancy, r.nmse, r.kl, r.kl_se, r.relative_kl, r.delta_ce, r.accuracy_damage,
       r.kl_hard, r.kl_full, r.kl_centred, r.kl_shuffled, r.kl_mean, r.kl_zero,
       r.kl_recovered, r.calibration_kl_recovered, r.entropy, r.cross_entropy, r.accuracy,
       r.mlflow_run_id, m.replicate_of, r.dictionary_id, r.kl_quadratic,
       r.kl_low, r.kl_high, r.kl_mean_low, r.kl_mean_high, r.kl_recovered_low, r.kl_recovered_high,
       r.shuffle_gap_low, r.shuffle_gap_high,
       d.rank AS live_concepts, checked.leaked_test AS leaked_examples, retraction.reason AS retracted, held.tokens_seen,
       g.series_id, {{ series_axes }},
       CASE WHEN r.concept_rows IS NULL THEN r.soft_occupancy ELSE coalesce(r.live_occupancy, 0) END AS compared_occupancy,
       CASE WHEN r.concept_rows IS NULL THEN r.k ELSE d.rank END AS compared_k,
       g.method <> ALL(s.unpooled_methods) AS pooled,
       t.logit_diff_clean, t.logit_diff, t.logit_diff_full, t.logit_diff_ablated, t.logit_diff_removed,
       t.task_accuracy, t.task_accuracy_clean,
       t.faithfulness, t.faithfulness_low, t.faithfulness_high,
       t.faithfulness_random, t.faithfulness_random_low, t.faithfulness_random_high,
       t.necessity, t.necessity_low, t.necessity_high,
       t.necessity_random, t.necessity_random_low, t.necessity_random_high,
       t.faithfulness_centred, t.calibration_faithfulness, t.site_share,
       t.logit_diff_clean_low, t.logit_diff_clean_high, t.task_accuracy_clean_low, t.task_accuracy_clean_high,
       r.ce_recovered, r.ce_recovered_full, r.l0, r.kl_closed, t.logit_diff_closed,
       r.live_occupancy, coalesce(d.dead_share, 1 - d.rank::float8 / d.k) AS dead_share, r.kl_rounding
FROM cdtrack.studies s
JOIN cdtrack.study_cells g ON g.study_id = s.id
JOIN cdtrack.results r ON r.cell_id = g.cell_id
-- LEFT, so that the planner drops these joins from queries that do not use them.
LEFT JOIN cdtrack.study_models m ON m.study_id = g.study_id AND m.model = g.model
LEFT JOIN cdtrack.study_checkpoints held ON (held.study_id, held.model, held.checkpoint) = (g.study_id, g.model, g.checkpoint)
LEFT JOIN cdtrack.dictionaries d ON d.id = r.dictionary_id
LEFT JOIN cdtrack.input_checks checked ON checked.input_id = d.input_id
LEFT JOIN cdtrack.retractions retraction ON retraction.cell_id = g.cell_id
LEFT JOIN cdtrack.task_results t ON t.cell_id = g.cell_id
LEFT JOIN cdtrack.series_axes axes ON axes.series_id = g.series_id;

COMMENT ON COLUMN cdtrack.cell_results.kl_rounding IS 'For a model that is held in bfloat16, the KL from the checkpoint''s predictions to the rounded model''s, on up to 64 test examples. NULL in float32.';
