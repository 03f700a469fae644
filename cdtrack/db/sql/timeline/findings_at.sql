{% from "timeline/timeline_runs_at.sql" import over_runs %}
{# Such as "head 1.0" or "layer 2's MLP". #}
{% macro named(alias) -%}
    CASE WHEN {{ alias }}.head IS NOT NULL THEN format('head %s.%s', {{ alias }}.layer, {{ alias }}.head)
         ELSE format('layer %s''s %s', {{ alias }}.layer,
                     CASE {{ alias }}.site WHEN 'mlp' THEN 'MLP' WHEN 'residual' THEN 'residual stream' ELSE {{ alias }}.site END) END
{%- endmacro %}
{# Such as "a, b and c", from the items of a group. #}
{% macro listed(item, order) -%}
    regexp_replace(string_agg({{ item }}, E'\x1f' ORDER BY {{ order }}), E'\x1f([^\x1f]*)$', ' and \1')
{%- endmacro %}
CREATE OR REPLACE FUNCTION cdtrack.findings_at(study text, min_accuracy double precision)
RETURNS TABLE (model text, task text, place integer, question text, sentence text) LANGUAGE sql STABLE SET jit = off AS $$
WITH things AS MATERIALIZED (
    SELECT t.*, {{ named("t") }} AS name, verdict IN ('forms', 'from_start') AS has_formed,
           'at ' || cdtrack.moment(step, checkpoint) || CASE
               WHEN checkpoint_high IS NULL AND checkpoint_low IS NULL THEN ' (no interval can be given)'
               ELSE format(' (95%% interval: %s)', concat_ws(', ',
                   coalesce('after ' || cdtrack.moment(step_low, checkpoint_low), 'perhaps from the start'),
                   coalesce('by ' || cdtrack.moment(step_high, checkpoint_high), 'perhaps not within the run'))) END AS at_length,
           'at ' || cdtrack.moment(step, checkpoint) || coalesce(
               ' (' || replace(cdtrack.moment(step_low, checkpoint_low) || ' to ' || cdtrack.moment(step_high, checkpoint_high), 'step ', '') || ')', '') AS at
    FROM cdtrack.timeline_at(study, min_accuracy) t
), behaviours AS (
    SELECT b.*, format('%s of %s rows', cdtrack.percent(last.accuracy), to_char(last.n, 'FM9,999,999,999')) AS final_accuracy,
           empty.is_enough, empty.kept, empty.accuracy_empty
    FROM things b
    JOIN (SELECT DISTINCT ON (model, task) model, task, accuracy, n FROM cdtrack.task_curves c WHERE c.study = findings_at.study
          ORDER BY model, task, checkpoint_rank DESC, accuracy IS NULL, series_id) AS last USING (model, task)
    LEFT JOIN cdtrack.empty_circuits(study, min_accuracy) AS empty USING (model, task)
    WHERE what = 'behaviour'
), bos_choices AS (
    SELECT DISTINCT model, coalesce(replicate_of, model) AS original, task, bos
    FROM cdtrack.studies s JOIN cdtrack.series ON series.study_id = s.id JOIN cdtrack.study_models USING (study_id, model)
    JOIN cdtrack.conditions c ON c.id = series.condition_id
    WHERE s.name = findings_at.study AND bos IS NOT NULL
), explained AS (
    -- Where it lies is told only of a behaviour that the model has, or had.
    SELECT model, task, CASE WHEN has_formed THEN checkpoint_rank END AS learned_rank
    FROM behaviours WHERE (has_formed OR verdict = 'lost') AND is_enough IS NOT true
), last_circuits AS (
    SELECT * FROM (
        SELECT DISTINCT ON (model, task) * FROM cdtrack.circuit_cells c WHERE c.study = findings_at.study AND objective IS NULL
        ORDER BY model, task, checkpoint_rank DESC
    ) AS last
    WHERE is_done AND (model, task) NOT IN (SELECT model, task FROM behaviours WHERE NOT has_formed OR is_enough)
), roles AS MATERIALIZED (
    SELECT * FROM cdtrack.head_roles r WHERE r.study = findings_at.study
), parts AS (
    SELECT model, task, c.*, {{ named("c") }} AS name, logit_diff_clean - logit_diff_empty AS whole, roles
    FROM last_circuits JOIN cdtrack.circuit_components c USING (cell_id)
    LEFT JOIN (
        -- A score is of random tokens, and does not say what the head does in this task. So it is given as a number, and not as a name.
        SELECT model, task, layer, head, string_agg(format('%s score %s', role, round(score::numeric, 2)), ', ' ORDER BY role) AS roles
        FROM roles WHERE score > 0.5 GROUP BY 1, 2, 3, 4
    ) AS of_heads USING (model, task, layer, head)
    WHERE is_fitted
), leading_parts AS (
    SELECT *, row_number() OVER (PARTITION BY model, task, verdict ORDER BY abs(size) DESC, position) AS place,
           count(*) OVER (PARTITION BY model, task, verdict) AS alike
    FROM parts, LATERAL (
        SELECT CASE WHEN verdict = 'compensated' THEN direct_effect WHEN abs(effect) < 0.05 * whole THEN mean_effect ELSE effect END AS size
    ) AS sized
    WHERE verdict IN ('supports', 'opposes', 'compensated')
), sites AS MATERIALIZED (
    -- Of each site's series and methods, the one whose concepts recover most, with its first seed. Baselines come last.
    SELECT *, row_number() OVER (PARTITION BY model, task ORDER BY site = 'residual', sign * largest DESC, name) AS place
    FROM (
        SELECT DISTINCT ON (t.model, t.task, name) t.*, abs(v.site_effect) AS largest, v.site_effect, v.site_verdict, r.ablation, series.is_searched, r.positions, r.k, r.site_share,
               round(r.hard_occupancy * r.k) AS selected, r.soft_occupancy * r.k AS gate_sum, r.faithfulness, r.faithfulness_low, r.faithfulness_high,
               r.faithfulness_by_variance, r.faithfulness_random, r.faithfulness_random_sd,
               count(*) OVER seeds AS seeds, count(*) FILTER (WHERE t.has_formed) OVER seeds AS formed_seeds
        FROM things t
        JOIN explained USING (model, task)
        JOIN cdtrack.site_verdicts(study) v USING (series_id, layer, method, seed)
        JOIN (SELECT id, is_searched FROM cdtrack.series) AS series ON series.id = t.series_id
        -- Two checkpoints with the same files share a cell, which then has two rows.
        CROSS JOIN LATERAL (
            SELECT * FROM cdtrack.cell_results r WHERE (r.study, r.cell_id, r.series_id) = (findings_at.study, t.cell_id, t.series_id) LIMIT 1
        ) AS r
        WHERE what = 'concepts' AND t.verdict <> 'incomplete'
        WINDOW seeds AS (PARTITION BY t.series_id, t.layer, t.method)
        ORDER BY t.model, t.task, name, t.method IN ('random', 'neurons'), t.seed, t.has_formed DESC, round(t.rise::numeric, 1) DESC, r.k, t.method
    ) AS best
), constant_sites AS (
    -- A component is ablated with its mean over all tokens, and a site at the target with its mean there.
    SELECT sites.*, abs(site_effect) / abs(whole) AS share
    FROM sites JOIN (SELECT model, task, name, effect, whole FROM parts WHERE verdict = 'supports') AS component USING (model, task, name)
    WHERE ablation = 'mean' AND positions = 'target' AND is_searched AND abs(site_effect) < effect / 4
), told_sites AS (
    SELECT * FROM sites
    WHERE place <= 3 AND site_verdict IN ('supports', 'opposes') AND (model, task, name) NOT IN (SELECT model, task, name FROM constant_sites)
), sentences (model, task, part, place, question, sentence) AS (
    SELECT model, task, 1, 0::bigint, 'when', CASE
        WHEN verdict = 'forms' THEN format('%s learns %s %s, and ends right on %s.', model, task, at_length, final_accuracy)
        WHEN verdict = 'from_start' AND checkpoints = 1 THEN format('%s has %s: it is right on %s.', model, task, final_accuracy)
        WHEN verdict = 'from_start' THEN format('%s has %s from its first checkpoint on, and ends right on %s.', model, task, final_accuracy)
        WHEN verdict = 'lost' THEN format('%s reaches %s on %s at %s, loses it %s, and ends right on %s.',
            model, cdtrack.percent(untrained + rise), task, cdtrack.moment(peak_step, peak_checkpoint), at_length, final_accuracy)
        WHEN verdict = 'absent' THEN format('%s does not have %s: it is right on %s at best, where chance is %s and %s is needed.',
            model, task, cdtrack.percent(untrained + rise), cdtrack.percent(untrained), cdtrack.percent(min_accuracy))
        WHEN verdict = 'unsure' THEN format('It is unsure whether %s has %s. It is right on %s in the end. %s', model, task, final_accuracy, reason)
        ELSE format('It is not known yet when %s has %s. %s', model, task, reason) END
    FROM behaviours
    UNION ALL
    SELECT model, task, 1, 1, 'when', format('At %s it is clearly below chance, at %s.', cdtrack.moment(dip_step, dip_checkpoint), cdtrack.percent(dip))
    FROM behaviours WHERE dip IS NOT NULL AND verdict <> 'incomplete'
    UNION ALL
    SELECT model, task, 1, 2, 'when', CASE bos
        WHEN 'omitted' THEN 'The sentences are scored without BOS, since a trial showed that this token lowers the accuracy.'
        ELSE 'The sentences are scored after BOS, although a trial showed that this token may lower the accuracy.' END
    FROM behaviours JOIN bos_choices USING (model, task)
    UNION ALL
    SELECT model, task, 2, 0, 'where', format(
        'The embeddings alone do it: with every head and MLP ablated, %s of the score is kept and %s of the test rows are right. No component carries it.',
        cdtrack.percent(kept), cdtrack.percent(accuracy_empty))
    FROM behaviours WHERE is_enough AND has_formed
    UNION ALL
    SELECT model, task, 2, -1, 'where', format(
        'The embeddings do much of it: with every head and MLP ablated, %s of the test rows are still right.', cdtrack.percent(accuracy_empty))
    FROM behaviours WHERE NOT is_enough AND has_formed AND accuracy_empty >= min_accuracy
    UNION ALL
    SELECT model, task, 2, 0, 'where', CASE
        WHEN NOT is_fitted THEN 'No circuit was fitted, since all heads and MLPs together add nothing clear to the score.'
        WHEN m.members IS NULL THEN 'No circuit that was fitted keeps 80% to 120% of what all heads and MLPs add to the score.'
        WHEN cardinality(m.members) = components THEN format('No smaller circuit was found: it takes all %s heads and MLPs.', components)
        ELSE format('A circuit of %s of its %s heads and MLPs keeps %s of what they all add to the score%s%s.',
            cardinality(m.members), components, cdtrack.percent(m.faithfulness),
            ' (95% interval: ' || cdtrack.percent(m.faithfulness_low) || ' to ' || cdtrack.percent(m.faithfulness_high) || ')',
            ', and as many at random keep ' || cdtrack.percent(m.faithfulness_random)) END
    FROM last_circuits c LEFT JOIN cdtrack.circuit_masks m ON m.cell_id = c.cell_id AND m.is_best,
    LATERAL (SELECT count(*) AS components FROM cdtrack.circuit_components WHERE cell_id = c.cell_id) AS counted
    UNION ALL
    SELECT model, task, 2, array_position(ARRAY['supports', 'compensated', 'opposes'], verdict), 'where', format(
        CASE verdict WHEN 'supports' THEN 'The largest effects, as shares of what all add to the score (they overlap): %s.%s'
                     WHEN 'opposes' THEN 'Working against the behaviour: %s.%s'
                     ELSE 'Acting on the answer directly, but made up for by later layers when ablated: %s.%s' END,
        {{ listed("format('%s (%s)', name, concat_ws(', ', cdtrack.percent(size / whole) || CASE WHEN size = mean_effect AND size <> effect THEN ' under the mean' ELSE '' END, " ~
                  "CASE WHEN size * direct_effect < 0 AND abs(direct_effect) >= 0.05 * whole THEN 'but directly ' || cdtrack.percent(direct_effect / whole) END, roles))", "place") }},
        CASE WHEN max(alike) > 5 THEN format(' The view components has %s more.', max(alike) - 5) END)
    FROM leading_parts WHERE place <= 5 GROUP BY model, task, verdict
    UNION ALL
    SELECT model, task, 2, 4, 'where', format('The largest direct effect is that of %s (%s).', name, cdtrack.percent(direct_effect / whole))
    FROM (SELECT DISTINCT ON (model, task) * FROM parts WHERE direct_effect IS NOT NULL ORDER BY model, task, direct_effect DESC) AS largest
    WHERE direct_effect >= 0.05 * whole AND verdict IN ('supports', 'compensated')
      AND (model, task, name) NOT IN (SELECT model, task, name FROM leading_parts WHERE verdict = 'supports' AND place = 1)
    UNION ALL
    -- An effect may go on growing long after the behaviour has formed, so the sentence says what the step means.
    SELECT model, task, 2, 5 + (NOT has_formed)::integer, 'where', format(
        CASE WHEN has_formed THEN 'Half of the peak effect is reached for good by %s.%s' ELSE 'An earlier effect is lost by %s.' END,
        {{ listed("name || CASE WHEN verdict = 'from_start' THEN ' from the start' ELSE ' ' || at END", "checkpoint_rank, place") }},
        CASE WHEN bool_or(checkpoint_rank > learned_rank) THEN ' An effect can go on growing after accuracy has risen.' END)
    FROM (
        SELECT things.*, learned_rank, row_number() OVER (PARTITION BY model, task, has_formed ORDER BY rise DESC) AS place
        FROM things JOIN explained USING (model, task)
        WHERE what = 'component' AND sign > 0 AND checkpoints > 1 AND (has_formed OR verdict = 'lost')
    ) AS main
    WHERE place <= 4 GROUP BY model, task, has_formed
    UNION ALL
    -- A study without circuits can only speak of the sites on its grid.
    SELECT model, task, 2, array_position(ARRAY['supports', 'compensated', 'opposes'], site_verdict), 'where', format(
        CASE site_verdict WHEN 'supports' THEN 'Of the sites on the grid, these support it, with this share of the score: %s.'
                          WHEN 'opposes' THEN 'These work against it: %s.'
                          ELSE 'These act on the answer directly, but later layers make up for their loss: %s.' END,
        {{ listed("name || coalesce(' (' || CASE WHEN site_verdict <> 'compensated' THEN cdtrack.percent(site_share) END || ')', '')", "place") }})
    FROM (SELECT *, row_number() OVER (PARTITION BY model, task, site_verdict ORDER BY largest DESC) AS among FROM sites) AS ranked
    WHERE site_verdict IN ('supports', 'opposes', 'compensated') AND among <= 5 AND NOT is_searched
      AND (model, task) NOT IN (SELECT model, task FROM last_circuits)
    GROUP BY model, task, site_verdict
    UNION ALL
    SELECT model, task, 2, 6, 'where',
           'No site on the grid is shown to account for half of it. Without `layers` and `sites`, a study searches all heads and MLPs.'
    FROM sites WHERE NOT is_searched AND (model, task) NOT IN (SELECT model, task FROM last_circuits)
    GROUP BY model, task HAVING NOT coalesce(bool_or(site_verdict = 'supports' AND site_share >= 0.5), false)
    UNION ALL
    SELECT model, task, 3, place, 'what', format('In %s%s, %s %s %s concepts %s %s%s of its effect%s.%s%s',
        name, CASE WHEN positions = 'all' THEN ' at all positions' END,
        -- Faithfulness is measured with the gates as they are, and not rounded.
        CASE WHEN gate_sum - selected >= 0.5 THEN format('partly open gates worth %s of', round(gate_sum::numeric, 1))
             WHEN selected = k THEN 'all' ELSE selected || ' of' END,
        k, method, CASE WHEN selected = 1 AND gate_sum < 1.5 THEN 'keeps' ELSE 'keep' END, cdtrack.percent(faithfulness),
        ' (' || cdtrack.percent(faithfulness_low) || ' to ' || cdtrack.percent(faithfulness_high) || ')',
        CASE WHEN selected < k THEN format('; as many in order of variance keep %s, and at random %s ± %s',
            cdtrack.percent(faithfulness_by_variance), cdtrack.percent(faithfulness_random), cdtrack.percent(faithfulness_random_sd)) END,
        CASE WHEN verdict = 'forms' THEN ' The score that its concepts carry passes half of its peak for good ' || at || '.'
             WHEN verdict = 'lost' THEN ' The score that its concepts carry falls under half of its peak ' || at || '.'
             WHEN verdict = 'from_start' AND checkpoints > 1 THEN ' The score that its concepts carry is over half of its peak from the start.' WHEN verdict = 'unsure' THEN ' ' || reason END,
        CASE WHEN seeds > 1 THEN format(' Its concepts form with %s of %s seeds.', formed_seeds, seeds) END)
    FROM told_sites WHERE faithfulness IS NOT NULL
    UNION ALL
    SELECT model, task, 3, 9, 'what', format(
        'At the answer, %s writes nearly the same for every prompt: its mean there costs only %s. Its effect above is that of a mean over all tokens.',
        name, cdtrack.percent(share))
    FROM constant_sites
    UNION ALL
    SELECT model, task, 3, 10 + (site_verdict = 'unsure')::integer, 'what', format('No concepts are named in %s: %s.', {{ listed("name", "place") }},
        CASE site_verdict WHEN 'compensated' THEN 'later layers make up for an ablation there, so a mask cannot show which ones matter'
                          ELSE 'the test rows show no clear effect of an ablation there' END)
    FROM sites
    WHERE place <= 3 AND site_verdict IN ('compensated', 'unsure') AND (model, task, name) NOT IN (SELECT model, task, name FROM constant_sites)
    GROUP BY model, task, site_verdict
    UNION ALL
    SELECT t.model, t.task, 4, min(s.place), 'order', format(outcome, {{ listed("t.name || CASE WHEN t.precedes_behaviour THEN coalesce(', from ' || cdtrack.moment(t.step, t.checkpoint) || ' on', '') ELSE '' END", "s.place") }})
    FROM things t JOIN told_sites s USING (series_id, layer, method, seed),
    LATERAL (SELECT CASE
        WHEN t.precedes_behaviour THEN 'Concepts came first in %s: the last checkpoint can use them from before the behaviour began.'
        WHEN NOT t.precedes_behaviour THEN 'In %s, no checkpoint shows concepts from before accuracy began to rise.'
        WHEN t.reason LIKE 'Concepts of untrained%' THEN 'Whether concepts came first in %s cannot be told, since those of untrained weights do nearly as well.'
        ELSE 'Whether concepts came first in %s is undecided: see timeline.' END AS outcome) AS worded
    WHERE t.what = 'transfer' AND t.checkpoints > 1 AND t.verdict <> 'incomplete'
    GROUP BY t.model, t.task, outcome
), over_runs (model, task, what, site, layer, role, method, runs, forms_in, unsure_in, step_earliest, step_median, step_latest, intervals_overlap) AS (
    {{ over_runs("things", "roles", "findings_at") }}
), with_runs AS (
    TABLE sentences
    UNION ALL
    SELECT model, task, 5, 0, 'runs', format('%s forms in %s of %s runs%s%s.%s%s', task, forms_in, runs,
        CASE WHEN step_earliest = step_latest THEN ', at ' || cdtrack.moment(step_latest, NULL)
             ELSE ', from ' || cdtrack.moment(step_earliest, NULL) || ' to ' || cdtrack.moment(step_latest, NULL) END,
        CASE WHEN unsure_in > 0 THEN format(', and is not settled in %s', unsure_in) END,
        CASE WHEN intervals_overlap THEN ' Their intervals overlap.' WHEN NOT intervals_overlap THEN ' Their intervals do not all overlap, so the step depends on the run.' END,
        CASE WHEN (SELECT count(*) FROM bos_choices c WHERE (original, c.task, bos) = (over_runs.model, over_runs.task, 'omitted')) BETWEEN 1 AND runs - 1
             THEN ' Only some of them are scored without BOS, which may also set them apart.' END)
    FROM over_runs WHERE runs > 1 AND what = 'behaviour'
    UNION ALL
    SELECT model, task, 5, 1, 'runs', 'Matched by layer and role, ' || {{ listed("format('%s forms in %s of %s%s', CASE WHEN role IS NULL THEN " ~ "format('layer %s''s %s', layer, CASE site WHEN 'mlp' THEN 'MLP' ELSE site END)" ~ " ELSE format('layer %s''s best %s head', layer, role) END, forms_in, runs, ' (not settled in ' || nullif(unsure_in, 0) || ')')", "layer, site, role") }} || '.'
    FROM (SELECT *, row_number() OVER (PARTITION BY model, task ORDER BY role IS NULL, forms_in DESC, layer) AS place
          FROM over_runs WHERE runs > 1 AND what = 'component' AND forms_in > 0) AS main
    WHERE place <= 4 GROUP BY model, task
)
SELECT model, task, (row_number() OVER (PARTITION BY model, task ORDER BY part, place))::integer, question, replace(sentence, E'\x1f', ', ')
FROM with_runs
ORDER BY task, part = 5, model, part, with_runs.place
$$;

COMMENT ON FUNCTION cdtrack.findings_at IS 'findings with a min_accuracy of your own.';
