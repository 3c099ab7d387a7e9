"""Trains a model's weights. Forward, backward and the update are one compiled program."""

from strop.training.trainer import Trainer

__all__ = ["Trainer"]
