"""The exceptions that strop raises."""


class StropError(Exception):
    """The base of every error that strop raises on purpose."""


class ModelError(StropError):
    """The model is damaged, or contradicts itself."""


class NoWeights(ModelError):
    """The model is a network without its weights. Private: `strop bench` makes some up."""


class UnsupportedError(StropError):
    """The model is sound, but needs something that strop does not have."""


class InputError(StropError):
    """An input or an option does not suit the model."""


class OtherCase(InputError):
    """The inputs give another answer to a question that the model was built on. Private: a Session changes its case."""

    def __init__(self, message: str, question: int = 0, answer: int = 0) -> None:
        super().__init__(message)
        self.question, self.answer = question, answer


class SizesDiffer(InputError):
    """Two axes of one name have different sizes. Private: a Session gives them two names."""
