# DPC's Table 5, "SPB + VLB + DMP".
method: dpc
branches: both
mask_share: 0.15
