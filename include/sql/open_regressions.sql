-- The regressions that still stand and that nobody has accepted, the largest first.
SELECT change_id, suite, job, parameters, host, metric, first_at, change_pct, scope, environment_changes,
    standing_pct
FROM changes
WHERE state = 'open'
    -- The sample's are listed only while the warehouse holds nothing else.
    AND (
        case_id NOT IN (SELECT case_id FROM results WHERE suite = 'sample' AND source = 'sample')
        OR NOT EXISTS (SELECT 1 FROM results WHERE source <> 'sample')
    )
ORDER BY ABS(standing_pct) DESC NULLS FIRST, change_id;
