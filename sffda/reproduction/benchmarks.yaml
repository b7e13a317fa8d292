# What the papers say of each benchmark. `images` is from DSSG's Table XI, and `zero_shot` from its Tables I to IV, in
# the order of the domains. A domain's `names` are the others that its folder, list file or captions go by.
# A benchmark that is part of a larger set names the `lists` that choose its images.
office-31:
  metric: accuracy
  domains:
    amazon: {images: 2817}
    dslr: {images: 498}
    webcam: {images: 795}
  zero_shot: {rn50: [73.2, 72.5, 70.1], vitb16: [78.9, 79.9, 76.9]}
office-home:
  metric: accuracy
  domains:
    art: {images: 2427}
    clipart: {images: 4365}
    product: {images: 4439}
    real-world: {images: 4357}
  zero_shot: {rn50: [71.5, 54.5, 80.0, 82.3], vitb16: [82.3, 71.3, 89.2, 89.9]}
mini-domainnet:
  metric: accuracy
  lists: &domainnet-126-lists datasets/domainnet-126/*_list.txt of github.com/DianCh/AdaContrast
  domains:
    clipart: {images: 18523}
    painting: {images: 30042}
    real: {images: 69622}
    sketch: {images: 24147}
  zero_shot: {rn50: [68.4, 69.3, 86.2, 65.9], vitb16: [84.2, 82.0, 91.5, 80.9]}
visda:
  metric: mean_class_accuracy
  domains:
    real: {images: 55388, names: [validation]}
  zero_shot: {rn101: [84.4], vitb16: [88.0]}
domainnet-126:  # DPC's paper gives no counts.
  metric: accuracy
  lists: *domainnet-126-lists
  domains: {clipart: {}, painting: {}, real: {}, sketch: {}}
  zero_shot: {}
