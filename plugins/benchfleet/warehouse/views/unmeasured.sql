SELECT t.trial_id, r.metric, r.reason
FROM trials t
JOIN null_reasons r ON r.reasons_id = t.reasons_id
