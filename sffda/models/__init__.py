"""All that inference needs. These files are saved with each checkpoint, so they import only one another."""

from typing import TypeAlias

from transformers import AutoConfig, AutoModelForImageClassification

from .configuration_sffda import SffdaConfig
from .modeling_sffda import SffdaForImageClassification
from .stock import StockClassifier

__all__ = ["Classifier", "SffdaConfig", "SffdaForImageClassification", "StockClassifier"]

Classifier: TypeAlias = SffdaForImageClassification | StockClassifier

AutoConfig.register(SffdaConfig.model_type, SffdaConfig, exist_ok=True)
AutoModelForImageClassification.register(SffdaConfig, SffdaForImageClassification, exist_ok=True)
SffdaConfig.register_for_auto_class()
SffdaForImageClassification.register_for_auto_class("AutoModelForImageClassification")
