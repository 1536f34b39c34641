"""The configuration that both sites share: the plan, the cohort statistics and the commands' options."""
