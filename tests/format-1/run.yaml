asked:
  data: photos
  root: null
  classes: null
  template: null
  captions: photos.jsonl
  model: clip
  method: auto
  class_prior: null
  max_images: null
  output: out
  train: tail
  tail_blocks: 2
  epochs: null
  max_steps: null
  head_epochs: null
  batch_size: 32
  optimizer: null
  learning_rate: null
  head_learning_rate: null
  weight_decay: 0.0005
  augmentation: null
  precision: fp32
  compile: null
  seed: 2020
  calibration_interval: 1.0
  contrastive_weight: 0.5
  self_training_weight: 0.1
  distillation_weight: 0.5
  confidence_threshold: 0.9
  loss_form: code
decided:
  method: dssg-pac+graph-mixture
  reasons:
  - 'Chose DSSG-PAC, guided by graph-mixture, on 40 of 40 captions: their fit is 0.97,
    where chance gives 0.5.'
  - All classes seem to be present, so each was given its own cluster of images.
  - 24 near-duplicates took the answer of the image that they repeat.
  classes:
  - circle
  - cross
  - square
  - triangle
  device: cpu
  precision: fp32
  training:
    train: tail
    tail_blocks: 2
    epochs: 3
    max_steps: null
    head_epochs: 30
    batch_size: 32
    optimizer: adamw
    learning_rate: 1.0e-05
    head_learning_rate: 0.03
    weight_decay: 0.0005
    augmentation: none
    precision: fp32
    compile: null
    seed: 2020
  versions:
    sffda: 0.1.0
    torch: 2.14.1
    transformers: 5.27.1
