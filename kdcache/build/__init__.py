"""The steps of a build: resolve, plan, execute and finish."""
