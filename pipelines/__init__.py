"""The stages between a table and a registered model. All Ray, storage and MLflow code is here."""
