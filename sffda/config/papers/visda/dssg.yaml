# VisDA-2017's loss weights in DSSG's Table XI.
extends: [common/dssg, visda/classes]
contrastive_weight: 1.0
self_training_weight: 1.0
distillation_weight: 0.1
# The authors' code prepares this benchmark's images unlike the others'.
augmentation: flip
normalize: imagenet
