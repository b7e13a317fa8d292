# DPC's Table 5, "SPB + DMP".
method: dpc
branches: source
mask_share: 0.15
