# DPC's Table 5, read as both branches learning and one of them on masked images.
method: dpc
masked_branches: source
mask_share: 0.15
