"""The two models and their parts, in torch alone: nothing here imports Ray or MLflow."""
