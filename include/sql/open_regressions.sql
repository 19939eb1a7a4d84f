-- The regressions that still stand and that nobody has accepted, the largest first.
SELECT change_id, suite, job, parameters, host, metric, first_at, change_pct, scope, environment_changes
FROM changes
WHERE worse AND is_latest AND NOT accepted
    -- The sample's are listed only while the warehouse holds nothing else.
    AND (
        case_id NOT IN (SELECT case_id FROM results WHERE suite = 'sample' AND source = 'sample')
        OR NOT EXISTS (SELECT 1 FROM results WHERE source <> 'sample')
    )
ORDER BY ABS(change_pct) DESC, change_id;
