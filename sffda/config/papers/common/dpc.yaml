# DPC with the paper's backbone. Section 4.1 takes the prompts' settings from CoCoOp: the rate, its decay, the epochs
# and the augmentation. The paper gives no rate for the source model and no loss weights, so those are ours.
method: dpc
model: timm/vit_base_patch16_clip_224.openai
template: a photo of a {}
epochs: 10
head_learning_rate: 2e-3
rate_decay: cosine
augmentation: resized-crop
learning_rate: 5e-5
diversity_weight: 3
mask_share: 0.15
