"""The source site, which has labeled scans: training, mixture fitting, privacy audits, releases and federation."""
