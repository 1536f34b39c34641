"""Post-processing rules, one module each: `connected_components`, `position`, `air` and `findings`.

A rule's module measures it on one labeled patient (`measure_*`), aggregates the measurements over a cohort
(`aggregate_patient_*`) and over the members of a federation (`aggregate_member_*`), and applies it to a prediction.
The aggregated values are the fields of `shared.config.cohort.StructureStatistics`.
"""
