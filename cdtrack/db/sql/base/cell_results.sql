CREATE OR REPLACE VIEW cdtrack.cell_results AS
SELECT s.name AS study, g.cell_id, g.model, g.checkpoint, g.layer, g.method, g.objective, g.penalty, g.seed,
       m.kind AS model_kind, m.family, stored.parameters, g.step, g.checkpoint_rank, g.layer_rank, stored.k,
       r.soft_occupancy, r.hard_occupancy, r.nmse, r.kl, r.kl_se, r.relative_kl, r.delta_ce, r.accuracy_damage,
       r.kl_hard, r.kl_full, r.kl_centred, r.kl_shuffled, r.kl_mean, r.kl_zero,
       r.kl_recovered, r.calibration_kl_recovered, r.entropy, r.cross_entropy, r.accuracy,
       stored.mlflow_run_id, m.replicate_of, stored.dictionary_id, r.kl_quadratic,
       r.kl_low, r.kl_high, r.kl_mean_low, r.kl_mean_high, r.kl_recovered_low, r.kl_recovered_high,
       r.shuffle_gap_low, r.shuffle_gap_high,
       d.rank AS live_concepts, checked.leaked_test AS leaked_examples, retraction.reason AS retracted, point.tokens_seen,
       g.series_id, {{ series_axes }},
       {{ compared }},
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
       r.live_occupancy, coalesce(d.dead_share, 1 - d.rank::float8 / d.k) AS dead_share, r.kl_rounding, r.refining_steps,
       t.faithfulness_by_variance, t.faithfulness_random_sd, t.calibration_ceiling, t.calibration_recovered, i.ablation,
       t.direct_effect, t.logit_diff_empty, t.task_accuracy_empty
FROM cdtrack.studies s
JOIN cdtrack.study_cells g ON g.study_id = s.id AND g.untrained_seed IS NULL
JOIN cdtrack.results stored ON stored.cell_id = g.cell_id
LEFT JOIN {{ counted("results") }} r ON r.cell_id = g.cell_id
-- LEFT, so that the planner drops these joins from queries that do not use them.
LEFT JOIN cdtrack.study_models m ON m.study_id = g.study_id AND m.model = g.model
LEFT JOIN cdtrack.study_checkpoints point ON (point.study_id, point.model, point.checkpoint) = (g.study_id, g.model, g.checkpoint)
LEFT JOIN cdtrack.dictionaries d ON d.id = r.dictionary_id
LEFT JOIN cdtrack.cells c ON c.id = g.cell_id
LEFT JOIN cdtrack.inputs i ON i.id = c.input_id
LEFT JOIN cdtrack.input_checks checked ON checked.input_id = c.input_id
LEFT JOIN cdtrack.retractions retraction ON retraction.cell_id = g.cell_id
LEFT JOIN cdtrack.task_results t ON t.cell_id = r.cell_id
LEFT JOIN cdtrack.series_axes axes ON axes.series_id = g.series_id;

COMMENT ON VIEW cdtrack.cell_results IS 'A row per study and finished cell of concepts, measured on the test split in the full model (for transfer, the last checkpoint). A retracted cell has a row too, with NULL for every measure.';
COMMENT ON COLUMN cdtrack.cell_results.checkpoint IS 'The checkpoint''s label in this study; for transfer, the source.';
COMMENT ON COLUMN cdtrack.cell_results.family IS 'The study''s name for a group of model sizes.';
COMMENT ON COLUMN cdtrack.cell_results.parameters IS 'The model''s number of parameters.';
COMMENT ON COLUMN cdtrack.cell_results.k IS 'The number of concepts.';
COMMENT ON COLUMN cdtrack.cell_results.soft_occupancy IS 'The sum of the gates, over K.';
COMMENT ON COLUMN cdtrack.cell_results.hard_occupancy IS 'The share of concepts whose gate is above 0.5.';
COMMENT ON COLUMN cdtrack.cell_results.nmse IS 'Squared error of the masked reconstruction, over the activation''s variance; NULL if it does not vary.';
COMMENT ON COLUMN cdtrack.cell_results.kl IS 'Mean KL from the untouched model to the model with the masked reconstruction, in nats.';
COMMENT ON COLUMN cdtrack.cell_results.kl_se IS 'Standard error of kl, clustered by document; NULL with fewer than 10 test documents.';
COMMENT ON COLUMN cdtrack.cell_results.relative_kl IS 'kl over the mean entropy of the untouched model.';
COMMENT ON COLUMN cdtrack.cell_results.delta_ce IS 'Rise in the cross-entropy of the gold label, in nats.';
COMMENT ON COLUMN cdtrack.cell_results.accuracy_damage IS 'Fall in top-1 accuracy, in percentage points.';
COMMENT ON COLUMN cdtrack.cell_results.kl_hard IS 'KL with the 0/1 mask.';
COMMENT ON COLUMN cdtrack.cell_results.kl_full IS 'KL with all gates open: what the dictionary itself loses.';
COMMENT ON COLUMN cdtrack.cell_results.kl_centred IS 'KL when a closed gate keeps its concept''s train mean.';
COMMENT ON COLUMN cdtrack.cell_results.kl_shuffled IS 'kl_centred with the gates permuted; mean of 3 permutations.';
COMMENT ON COLUMN cdtrack.cell_results.kl_mean IS 'KL with the train mean, or a task''s counterfactual, in place of the activation: how much the site matters.';
COMMENT ON COLUMN cdtrack.cell_results.kl_zero IS 'KL with zero in place of the activation.';
COMMENT ON COLUMN cdtrack.cell_results.kl_recovered IS '1 - kl / kl_mean, or with keep_error 1 - kl / kl_closed; NULL where kl_mean is below 1e-7, or kl_closed below 0.001.';
COMMENT ON COLUMN cdtrack.cell_results.calibration_kl_recovered IS 'kl_recovered on the calibration split, for choosing among masks.';
COMMENT ON COLUMN cdtrack.cell_results.entropy IS 'Mean entropy of the untouched model, in nats.';
COMMENT ON COLUMN cdtrack.cell_results.cross_entropy IS 'Mean cross-entropy of the gold label in the untouched model, in nats.';
COMMENT ON COLUMN cdtrack.cell_results.accuracy IS 'Top-1 accuracy of the untouched model, in percent.';
COMMENT ON COLUMN cdtrack.cell_results.mlflow_run_id IS 'The cell''s MLflow run.';
COMMENT ON COLUMN cdtrack.cell_results.replicate_of IS 'The model of which this one is another training run.';
COMMENT ON COLUMN cdtrack.cell_results.dictionary_id IS 'The cell''s own (source) row of dictionaries.';
COMMENT ON COLUMN cdtrack.cell_results.kl_quadratic IS 'The second-order estimate of kl: the mean of ½ δᵀGδ, for the residual δ and the Fisher matrix G at the site. NULL if the model has an operation without a forward-mode derivative.';
COMMENT ON COLUMN cdtrack.cell_results.kl_low IS 'Lower end of the 95% bootstrap interval, over test documents, of kl; NULL with fewer than 10 test documents.';
COMMENT ON COLUMN cdtrack.cell_results.kl_high IS 'Its upper end.';
COMMENT ON COLUMN cdtrack.cell_results.kl_mean_low IS 'Lower end of the 95% bootstrap interval, over test documents, of kl_mean; NULL with fewer than 10 test documents.';
COMMENT ON COLUMN cdtrack.cell_results.kl_mean_high IS 'Its upper end.';
COMMENT ON COLUMN cdtrack.cell_results.kl_recovered_low IS 'Lower end of the 95% bootstrap interval, over test documents, of kl_recovered; NULL with fewer than 10 test documents.';
COMMENT ON COLUMN cdtrack.cell_results.kl_recovered_high IS 'Its upper end.';
COMMENT ON COLUMN cdtrack.cell_results.shuffle_gap_low IS 'Lower end of the 95% bootstrap interval, over test documents, of kl_shuffled - kl_centred, paired; NULL with fewer than 10 test documents.';
COMMENT ON COLUMN cdtrack.cell_results.shuffle_gap_high IS 'Its upper end.';
COMMENT ON COLUMN cdtrack.cell_results.live_concepts IS 'The concepts that a mask could need: those with an atom or, in a sparse dictionary, those that fire on calibration.';
COMMENT ON COLUMN cdtrack.cell_results.leaked_examples IS 'Test examples whose token ids are also those of a train or calibration example; NULL until they are checked.';
COMMENT ON COLUMN cdtrack.cell_results.retracted IS 'Why this result is known to be wrong; NULL if it is not. `cdtrack show` and the table results still give its measures.';
COMMENT ON COLUMN cdtrack.cell_results.tokens_seen IS 'The checkpoint''s training tokens, where its name gives them.';
COMMENT ON COLUMN cdtrack.cell_results.compared_occupancy IS 'The occupancy by which masks are limited and compared: over the live concepts. It is soft_occupancy where all are live.';
COMMENT ON COLUMN cdtrack.cell_results.compared_k IS 'The concepts that compared_occupancy is a share of.';
COMMENT ON COLUMN cdtrack.cell_results.pooled IS 'Whether statistics over all methods count it: not a baseline or an autoencoder beside another kind of method.';
COMMENT ON COLUMN cdtrack.cell_results.logit_diff_clean IS 'Tasks: the mean of the score m in the untouched model. m is the log of the answers'' probability, less that of the foils''.';
COMMENT ON COLUMN cdtrack.cell_results.logit_diff IS 'The mean of m with the masked reconstruction.';
COMMENT ON COLUMN cdtrack.cell_results.logit_diff_full IS 'The mean of m with all gates open.';
COMMENT ON COLUMN cdtrack.cell_results.logit_diff_ablated IS 'The mean of m with the task''s ablation in place of the activation: the counterfactual''s, or else the train mean.';
COMMENT ON COLUMN cdtrack.cell_results.logit_diff_removed IS 'The mean of m with the activation itself, each selected concept ablated.';
COMMENT ON COLUMN cdtrack.cell_results.task_accuracy IS 'The share of test prompts that are right under the mask, from 0 to 1, as in task_curves.';
COMMENT ON COLUMN cdtrack.cell_results.task_accuracy_clean IS 'The same in the untouched model.';
COMMENT ON COLUMN cdtrack.cell_results.faithfulness IS '(logit_diff - logit_diff_ablated) / (logit_diff_clean - logit_diff_ablated), with logit_diff_closed for logit_diff_ablated under keep_error; NULL where the denominator cannot be told from zero.';
COMMENT ON COLUMN cdtrack.cell_results.faithfulness_low IS 'Lower end of the 95% interval, over test groups, of faithfulness; NULL with fewer than 10.';
COMMENT ON COLUMN cdtrack.cell_results.faithfulness_high IS 'Its upper end.';
COMMENT ON COLUMN cdtrack.cell_results.faithfulness_random IS 'faithfulness_centred with the gates permuted among the live concepts; mean of 32 permutations, or of 3 where a closed gate gives zero.';
COMMENT ON COLUMN cdtrack.cell_results.faithfulness_random_low IS 'Lower end of the 95% interval, over test groups, of faithfulness_random; NULL with fewer than 10.';
COMMENT ON COLUMN cdtrack.cell_results.faithfulness_random_high IS 'Its upper end.';
COMMENT ON COLUMN cdtrack.cell_results.necessity IS '(logit_diff_clean - logit_diff_removed) over the same denominator as faithfulness.';
COMMENT ON COLUMN cdtrack.cell_results.necessity_low IS 'Lower end of the 95% interval, over test groups, of necessity; NULL with fewer than 10.';
COMMENT ON COLUMN cdtrack.cell_results.necessity_high IS 'Its upper end.';
COMMENT ON COLUMN cdtrack.cell_results.necessity_random IS 'necessity of as many live concepts chosen at random; mean of 3 draws.';
COMMENT ON COLUMN cdtrack.cell_results.necessity_random_low IS 'Lower end of the 95% interval, over test groups, of necessity_random; NULL with fewer than 10.';
COMMENT ON COLUMN cdtrack.cell_results.necessity_random_high IS 'Its upper end.';
COMMENT ON COLUMN cdtrack.cell_results.faithfulness_centred IS 'faithfulness when a closed gate keeps its concept''s train mean. It differs only where the ablation is zero.';
COMMENT ON COLUMN cdtrack.cell_results.calibration_faithfulness IS 'faithfulness on the calibration split, for choosing among masks.';
COMMENT ON COLUMN cdtrack.cell_results.site_share IS 'The share of logit_diff_clean (without a foil, of the answer''s probability) that is lost when the activation is ablated, or under keep_error with all gates closed; NULL where logit_diff_clean is not clearly above zero.';
COMMENT ON COLUMN cdtrack.cell_results.logit_diff_clean_low IS 'Lower end of the 95% interval, over test groups, of logit_diff_clean; NULL with fewer than 10.';
COMMENT ON COLUMN cdtrack.cell_results.logit_diff_clean_high IS 'Its upper end.';
COMMENT ON COLUMN cdtrack.cell_results.task_accuracy_clean_low IS 'Lower end of the 95% interval, over test groups, of task_accuracy_clean.';
COMMENT ON COLUMN cdtrack.cell_results.task_accuracy_clean_high IS 'Its upper end.';
COMMENT ON COLUMN cdtrack.cell_results.ce_recovered IS '(CE with zero in place of the activation - CE under the mask) / (CE with zero - untouched CE); NULL where zero does no clear harm, and in results from before 0.3.0.';
COMMENT ON COLUMN cdtrack.cell_results.ce_recovered_full IS 'The same with all gates open.';
COMMENT ON COLUMN cdtrack.cell_results.l0 IS 'The mean number of codes that are not zero, before the mask; NULL in results from before 0.3.0.';
COMMENT ON COLUMN cdtrack.cell_results.kl_closed IS 'With keep_error: KL with all gates closed, which leaves the offset and the dictionary''s error. Otherwise NULL.';
COMMENT ON COLUMN cdtrack.cell_results.logit_diff_closed IS 'With keep_error: the mean of m with all gates closed. Otherwise NULL.';
COMMENT ON COLUMN cdtrack.cell_results.live_occupancy IS 'The sum of the live concepts'' gates, over their number; NULL if there are none.';
COMMENT ON COLUMN cdtrack.cell_results.dead_share IS 'The share of concepts that have no atom; for topk, that were silent at the end of its training; for another autoencoder, that fire in no split.';
COMMENT ON COLUMN cdtrack.cell_results.kl_rounding IS 'For a model that is held in bfloat16, the KL from the checkpoint''s predictions to the rounded model''s, on up to 64 test examples. NULL in float32.';
COMMENT ON COLUMN cdtrack.cell_results.refining_steps IS 'For fisher: the corrections or steps made with the real KL, where the approximation failed on calibration; 0 where it held. NULL for other objectives, and in results from 0.3.0.';
COMMENT ON COLUMN cdtrack.cell_results.faithfulness_by_variance IS 'faithfulness_centred with the same gates given to the concepts in the order of their variance on train, with no fitting.';
COMMENT ON COLUMN cdtrack.cell_results.faithfulness_random_sd IS 'The standard deviation of the permutations whose mean is faithfulness_random.';
COMMENT ON COLUMN cdtrack.cell_results.direct_effect IS 'Of a task: the fall in the score when the site is ablated and only the last residual stream sees that. NULL for the residual stream, and in a post-norm model.';
COMMENT ON COLUMN cdtrack.cell_results.logit_diff_empty IS 'Of a task: the mean score with every head and MLP ablated, so that only the embeddings are left.';
COMMENT ON COLUMN cdtrack.cell_results.task_accuracy_empty IS 'The accuracy then.';
COMMENT ON COLUMN cdtrack.cell_results.calibration_ceiling IS 'faithfulness with all gates open, on the calibration split.';
COMMENT ON COLUMN cdtrack.cell_results.calibration_recovered IS 'logit_diff less its baseline, on the calibration split.';
COMMENT ON COLUMN cdtrack.cell_results.ablation IS 'What a closed gate gives: counterfactual, mean, or by the paper''s rule zero.';
