"""The classifiers as sffda holds them: what a checkpoint ships, with what adapting and publishing it need."""

from transformers import AutoConfig, AutoModelForImageClassification

from sffda.classifiers.adaptable import SffdaForImageClassification
from sffda.classifiers.dpc import DpcForImageClassification
from sffda.classifiers.migration import resnet_clip_of_format_1
from sffda.classifiers.stock import StockClassifier
from sffda.models.configuration_sffda import OTHER_BACKBONES, SffdaConfig

__all__ = ["Classifier", "DpcForImageClassification", "SffdaConfig", "SffdaForImageClassification", "StockClassifier"]

type Classifier = SffdaForImageClassification | StockClassifier

OTHER_BACKBONES["resnet-clip"] = resnet_clip_of_format_1
for _model in (SffdaForImageClassification, DpcForImageClassification):
    AutoConfig.register(_model.config_class.model_type, _model.config_class, exist_ok=True)
    AutoModelForImageClassification.register(_model.config_class, _model, exist_ok=True)
