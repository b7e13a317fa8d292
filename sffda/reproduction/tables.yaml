# The papers' tables and figures. A row is its `options`, over a packaged `config`, over the domain's own settings.
# A `sweep` stands for a row for each value. `paper` holds the paper's figures: for each domain, or one mean.
# The backbone `rn` is RN101 on VisDA and RN50 elsewhere. `minutes` are those of Table VIII, on an RTX 4090D.
main:  # DSSG's Tables I to IV, with the costs of its Tables VII and VIII
  rows:
    imcap-sfda:
      options: {method: imcap-sfda}
      paper:
        rn: {office-31: [77.8, 88.0, 86.2], office-home: [81.6, 76.7, 88.6, 89.8], mini-domainnet: [84.2, 84.0, 91.9, 83.8], visda: [88.7]}
        vitb16: {office-31: [85.2, 91.8, 91.6], office-home: [87.5, 87.0, 94.4, 93.9], mini-domainnet: [90.5, 89.4, 94.2, 89.1], visda: [91.8]}
      minutes: {office-31: [5.5, 3.8, 4.7], office-home: [8.9, 15.5, 15.7, 16.4], visda: [18.9]}
    dssg: &dssg
      options: {method: dssg}
      paper:
        rn: {office-31: [83.9, 93.0, 94.0], office-home: [84.5, 83.7, 94.5, 92.4], mini-domainnet: [86.8, 84.5, 93.5, 84.2], visda: [89.7]}
        vitb16: {office-31: [87.6, 98.4, 97.2], office-home: [90.0, 89.2, 97.3, 94.6], mini-domainnet: [90.8, 89.5, 95.1, 89.0], visda: [92.0]}
      minutes: {office-31: [6.5, 4.2, 5.8], office-home: [11.8, 20.5, 20.8, 21.4], visda: [21.4]}
    dssg-pac: &pac
      options: {method: dssg-pac}
      paper:
        rn: {office-31: [83.5, 92.0, 93.5], office-home: [84.5, 83.5, 94.2, 92.4], mini-domainnet: [86.5, 84.4, 93.4, 84.3], visda: [89.7]}
        vitb16: {office-31: [85.2, 97.5, 96.7], office-home: [90.1, 89.2, 97.3, 94.6], mini-domainnet: [90.8, 89.4, 95.1, 89.0], visda: [92.0]}
      minutes: {office-31: [5.4, 3.8, 5.0], office-home: [8.9, 15.3, 15.5, 16.3], visda: [18.9]}
table-5:
  rows:
    dssg: *dssg
    without-dsg:
      config: ablations/without-dsg
      paper:
        rn: {office-31: [80.84, 86.88, 91.53], office-home: [83.00, 80.61, 92.00, 91.74], visda: [88.79]}
        vitb16: {office-31: [85.41, 91.77, 92.58], office-home: [88.37, 88.08, 94.46, 94.24], visda: [91.79]}
    without-cmkd:
      config: ablations/without-cmkd
      paper:
        rn: {office-31: [81.35, 89.49, 91.74], office-home: [82.45, 82.23, 92.02, 91.40], visda: [89.68]}
        vitb16: {office-31: [85.00, 91.77, 95.22], office-home: [89.36, 88.05, 96.86, 94.38], visda: [92.00]}
    without-contrastive:
      config: ablations/without-contrastive
      paper:
        rn: {office-31: [75.97, 76.31, 74.72], office-home: [69.34, 41.64, 89.75, 88.51], visda: [10.35]}
        vitb16: {office-31: [85.50, 87.48, 89.77], office-home: [86.72, 82.01, 94.17, 94.15], visda: [90.74]}
    without-self-training:
      config: ablations/without-self-training
      paper:
        rn: {office-31: [78.63, 89.69, 89.01], office-home: [60.54, 55.24, 71.11, 70.48], visda: [70.34]}
        vitb16: {office-31: [84.88, 92.30, 92.32], office-home: [62.01, 63.96, 71.99, 69.79], visda: [86.84]}
table-6:
  rows:
    no-stream:
      config: ablations/no-stream
      paper:
        rn: {office-31: 35.74, office-home: 8.00, mini-domainnet: 6.14, visda: [10.87]}
        vitb16: {office-31: 84.84, office-home: 85.68, mini-domainnet: 88.20, visda: [90.58]}
    anchor-stream:
      config: ablations/anchor-stream
      paper:
        rn: {office-31: 27.92, office-home: 10.70, mini-domainnet: 2.98, visda: [10.62]}
        vitb16: {office-31: 85.09, office-home: 86.25, mini-domainnet: 88.46, visda: [90.62]}
    caption-stream:
      config: ablations/caption-stream
      paper:
        rn: {office-31: 83.99, office-home: 84.18, mini-domainnet: 85.97, visda: [88.71]}
        vitb16: {office-31: 89.53, office-home: 90.69, mini-domainnet: 90.78, visda: [91.80]}
    dual-stream:
      config: ablations/without-cmkd
      paper:
        rn: {office-31: 87.53, office-home: 87.02, mini-domainnet: 85.91, visda: [89.68]}
        vitb16: {office-31: 90.66, office-home: 92.16, mini-domainnet: 90.86, visda: [92.00]}
table-8:
  backbones: [vitb16]
  rows:
    dssg: *dssg
    dssg-pl:
      options: {method: dssg-pl}
      minutes: {office-31: [6.0, 4.1, 5.5], office-home: [11.0, 19.2, 19.5, 20.2], visda: [20.3]}
    dssg-pac: *pac
table-9:  # It trains nothing.
  proxies:
    explicit_matching: {office-31: [51.76, 58.63, 56.86], office-home: [59.46, 63.41, 78.37, 72.64], visda: [57.38]}
    implicit_matching: {office-31: [58.47, 71.08, 69.43], office-home: [70.37, 75.58, 86.96, 81.09], visda: [62.86]}
    ambiguity: {office-31: [16.05, 20.48, 20.25], office-home: [22.58, 33.86, 38.66, 32.64], visda: [19.78]}
    class_name_similarity: {office-31: [77.32, 79.72, 82.01], office-home: [77.75, 78.97, 91.71, 84.71], visda: [77.47]}
    prompted_class_similarity: {office-31: [77.32, 83.53, 83.02], office-home: [78.66, 79.93, 93.20, 87.26], visda: [79.74]}
table-12:
  oracle: true
  test_images: {mini-domainnet: 630}  # Its figures there are all multiples of 100 / 630.
  options: {evaluate_every: 1}
  rows:
    baseline:
      config: ablations/caption-stream
      paper:
        rn: {office-31: [78.13, 88.55, 86.04], office-home: [81.87, 77.25, 88.92, 89.95], mini-domainnet: [83.17, 77.62, 90.95, 78.89], visda: [88.95]}
        vitb16: {office-31: [85.20, 92.17, 93.08], office-home: [87.76, 87.06, 94.50, 94.29], mini-domainnet: [90.16, 83.33, 94.29, 86.83], visda: [91.75]}
    dsg:
      config: ablations/without-cmkd
      paper:
        rn: {office-31: [81.54, 90.16, 92.33], office-home: [82.94, 82.57, 92.25, 91.74], mini-domainnet: [83.49, 76.35, 92.06, 78.89], visda: [89.72]}
        vitb16: {office-31: [85.55, 95.38, 95.35], office-home: [89.62, 88.06, 96.91, 94.38], mini-domainnet: [89.68, 82.86, 94.92, 87.30], visda: [92.08]}
    static-cmkd:
      config: ablations/without-dsg
      paper:
        rn: {office-31: [82.00, 90.16, 92.70], office-home: [83.48, 80.38, 92.43, 92.06], mini-domainnet: [85.87, 77.62, 92.22, 80.32], visda: [89.12]}
        vitb16: {office-31: [86.16, 92.97, 92.20], office-home: [88.75, 88.04, 94.66, 94.22], mini-domainnet: [90.32, 83.33, 94.13, 87.14], visda: [91.78]}
    dsg-and-static-cmkd:
      config: ablations/static-cmkd
      paper:
        rn: {office-31: [83.95, 91.77, 93.58], office-home: [85.25, 83.96, 94.30, 92.66], mini-domainnet: [84.92, 76.35, 92.70, 80.48], visda: [89.60]}
        vitb16: {office-31: [86.01, 96.18, 94.97], office-home: [90.07, 89.21, 97.25, 94.58], mini-domainnet: [91.11, 83.17, 94.92, 87.62], visda: [92.07]}
    without-contrastive:
      config: ablations/without-contrastive
      paper:
        rn: {office-31: [84.06, 81.12, 82.64], office-home: [83.07, 69.19, 91.24, 87.80], mini-domainnet: [84.76, 76.67, 91.75, 76.51], visda: [84.07]}
        vitb16: {office-31: [87.50, 87.95, 91.19], office-home: [87.80, 82.96, 94.32, 94.15], mini-domainnet: [90.16, 81.75, 94.92, 86.19], visda: [90.68]}
    dssg:
      options: {method: dssg}
      paper:
        rn: {office-31: [85.27, 92.57, 94.09], office-home: [85.41, 84.08, 94.80, 92.82], mini-domainnet: [85.56, 77.94, 92.86, 80.00], visda: [89.98]}
        vitb16: {office-31: [87.79, 98.59, 98.36], office-home: [90.11, 89.39, 97.36, 94.61], mini-domainnet: [91.11, 83.65, 94.92, 87.62], visda: [92.13]}
table-13:
  backbones: [vitb16]
  rows:
    dssg-pac: *pac
    momentum-0.9:
      config: ablations/momentum-0.9
      paper: {vitb16: {office-31: [85.28, 97.26, 95.68], office-home: [89.83, 89.12, 97.25, 94.44], visda: [91.87]}}
    momentum-0.1:
      config: ablations/momentum-0.1
      paper: {vitb16: {office-31: [85.15, 97.46, 96.81], office-home: [90.08, 89.21, 97.32, 94.60], visda: [92.00]}}
    residual-interval:
      config: ablations/residual-interval
      paper: {vitb16: {office-31: [85.16, 97.46, 96.86], office-home: [90.08, 89.21, 97.31, 94.56], visda: [92.01]}}
    residual-cross:
      config: ablations/residual-cross
      paper: {vitb16: {office-31: [85.15, 97.46, 96.90], office-home: [90.06, 89.22, 97.31, 94.57], visda: [92.01]}}
figure-3:
  rows:
    dssg: *dssg
    dssg-stopgrad: {options: {method: dssg-stopgrad}}
    dssg-pl: {options: {method: dssg-pl}}
    dssg-learnproto: {options: {method: dssg-learnproto}}
    dssg-pac: {options: {method: dssg-pac}, sweep: {calibration_interval: [0.2, 0.5, 1, 2]}}
figure-4:
  rows:
    dssg-pac: {options: {method: dssg-pac, track_drift: true}}
figure-7:  # The text does not give the swept values of this figure or the next. These span those of Table XI.
  backbones: [vitb16]
  rows:
    dssg: {options: {method: dssg}, sweep: {distillation_weight: [0.1, 0.2, 0.3, 0.4, 0.5, 1]}}
figure-8:
  rows:
    imcap-sfda:
      options: {method: imcap-sfda}
      sweep: {contrastive_weight: [0.1, 0.3, 0.5, 1, 2], self_training_weight: [0.05, 0.1, 0.2, 0.5, 1]}

# DPC's tables run every pair of domains, by target and then by source. Its figures are as DSSG's paper quotes them.
dpc:
  setup: dpc
  rows:
    dpc:
      paper:
        vitb16:
          office-31: [83.9, 83.7, 96.9, 100.0, 97.0, 98.2]
          office-home: [86.3, 86.6, 87.6, 71.1, 74.1, 75.0, 87.1, 90.9, 91.8, 91.3, 91.6, 91.8]
          domainnet-126: [89.7, 86.1, 87.2, 82.5, 82.9, 84.8, 89.6, 91.2, 89.2, 82.1, 80.9, 81.4]
dpc-partial: {setup: dpc-partial, rows: {dpc: {}}}
dpc-open: {setup: dpc-open, metric: harmonic_mean, rows: {dpc: {}}}
dpc-table-5:
  setup: dpc
  rows:
    source: {config: ablations/dpc-source}
    source-masks: {config: ablations/dpc-source-masks}
    vision-language: {config: ablations/dpc-vision-language}
    vision-language-masks: {config: ablations/dpc-vision-language-masks}
    both: {config: ablations/dpc-both}
    both-source-masks: {config: ablations/dpc-both-source-masks}
    both-vision-language-masks: {config: ablations/dpc-both-vision-language-masks}
    both-masks: {config: ablations/dpc-both-masks}
dpc-figure-5:
  setup: dpc
  rows:
    dpc: {sweep: {trust_threshold: [0.7, 0.75, 0.8, 0.85, 0.9], mask_share: [0.05, 0.1, 0.15, 0.2, 0.25]}}
