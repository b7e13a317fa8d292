"""All that inference needs. These files are saved with each checkpoint, so they import only one another."""

from typing import TypeAlias

from transformers import AutoConfig, AutoModelForImageClassification

from .configuration_sffda import SffdaConfig
from .modeling_dpc import DpcForImageClassification
from .modeling_sffda import SffdaForImageClassification
from .stock import StockClassifier

__all__ = ["Classifier", "DpcForImageClassification", "SffdaConfig", "SffdaForImageClassification", "StockClassifier"]

Classifier: TypeAlias = SffdaForImageClassification | StockClassifier

for _model in (SffdaForImageClassification, DpcForImageClassification):
    AutoConfig.register(_model.config_class.model_type, _model.config_class, exist_ok=True)
    AutoModelForImageClassification.register(_model.config_class, _model, exist_ok=True)
    _model.config_class.register_for_auto_class()
    _model.register_for_auto_class("AutoModelForImageClassification")
