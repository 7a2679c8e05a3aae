"""The default fit for two classes: candidate models, ranked by one score and averaged."""
