WITH runs AS (
    SELECT
        campaign_id, case_id, host, trial_id, source, suite, job, parameters, model, gpu_count, gpu_name,
        started_at, verdict, scaling_factor, system_energy_j, gpu_energy_to_target_j,
        -- MLPerf's own logs are scored as it scores them, which a suspect run does not change.
        -- A cold first run keeps its time too: a slow start is off the clock, and the slowest run is dropped.
        CASE WHEN converged AND (verdict = 'trusted' OR (verdict = 'suspect' AND (source = 'mlperf' OR (
            SELECT MIN(CASE WHEN f.code = 'cold_first_trial' THEN 1 ELSE 0 END) FROM trial_findings f
            WHERE f.trial_id = trials.trial_id AND f.verdict <> 'trusted'
        ) = 1))) THEN time_to_target_s END AS run_s,
        CASE WHEN source = 'mlperf' AND job = 'unet3d' THEN 4 ELSE 1 END AS dropped_at_each_end
    FROM trials
    -- A target can come from the job's log alone. A run that crashed never says whether it was reached.
    WHERE (campaign_id, case_id) IN (SELECT campaign_id, case_id FROM trials WHERE converged IS NOT NULL)
        AND COALESCE(status, '') <> 'cancelled' AND set_aside IS NULL
),
-- A run without a time counts as the slowest.
ranked AS (
    SELECT
        runs.*,
        ROW_NUMBER() OVER (PARTITION BY campaign_id, case_id, host ORDER BY run_s IS NULL, run_s, trial_id) AS place,
        COUNT(*) OVER (PARTITION BY campaign_id, case_id, host) AS last_place
    FROM runs
),
totals AS (
    SELECT
        campaign_id, case_id, host, MIN(source) AS source, MIN(suite) AS suite, MIN(job) AS job,
        MIN(parameters) AS parameters, MIN(model) AS model, MIN(gpu_count) AS gpu_count,
        MIN(gpu_name) AS gpu_name, MIN(started_at) AS started_at,
        COUNT(*) AS runs,
        COUNT(run_s) AS converged_runs,
        COUNT(*) FILTER (WHERE verdict = 'suspect') AS suspect_runs,
        COALESCE(MAX(scaling_factor), 1) AS scaling_factor,
        AVG(run_s) FILTER (WHERE kept) AS mean_s,
        CASE WHEN COUNT(*) FILTER (WHERE kept AND system_energy_j IS NULL) = 0
            THEN AVG(system_energy_j) FILTER (WHERE kept) END AS mean_j,
        CASE WHEN COUNT(*) FILTER (WHERE kept AND gpu_energy_to_target_j IS NULL) = 0
            THEN AVG(gpu_energy_to_target_j) FILTER (WHERE kept) END AS gpu_mean_j,
        CASE
            WHEN COUNT(*) < 3 THEN 'A score needs at least three runs.'
            WHEN COUNT(*) <= 2 * MAX(dropped_at_each_end) THEN 'A score of unet3d needs at least nine runs.'
            WHEN COUNT(*) - COUNT(run_s) > MAX(dropped_at_each_end)
                THEN 'Too many runs were suspect or rejected, or did not reach the target.'
        END AS void_reason
    FROM (
        SELECT ranked.*, place > dropped_at_each_end AND place <= last_place - dropped_at_each_end AS kept
        FROM ranked
    ) AS marked
    GROUP BY campaign_id, case_id, host
)
SELECT
    campaign_id, case_id, host, source, suite, job, parameters, model, gpu_count, gpu_name, started_at,
    runs, converged_runs, suspect_runs, scaling_factor,
    CASE WHEN void_reason IS NULL THEN mean_s * scaling_factor END AS score_s,
    CASE WHEN void_reason IS NULL THEN mean_j * scaling_factor END AS energy_j,
    CASE WHEN void_reason IS NULL THEN gpu_mean_j * scaling_factor END AS gpu_energy_j,
    void_reason
FROM totals
