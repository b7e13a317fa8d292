# The common settings of DSSG's Table XI. The image sizes and the form of the losses are those of the authors' code.
method: dssg
train: full
optimizer: sgd
weight_decay: 5e-4
batch_size: 32
head_epochs: 0
confidence_threshold: 0.9
loss_form: code
rate_decay: inverse
augmentation: crop
patch_dropout: 0
gradient_limit: 0
resize: stretch
