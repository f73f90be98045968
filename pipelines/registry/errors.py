"""The error for all that goes wrong with MLflow."""

from vistaray.models.errors import VistarayError


class TrackingError(VistarayError):
    """MLflow, its database or its artifact store cannot be reached, or refused."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.not_found = code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
