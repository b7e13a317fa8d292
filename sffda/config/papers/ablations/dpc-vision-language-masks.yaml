# DPC's Table 5, "VLB + DMP".
method: dpc
branches: vision-language
mask_share: 0.15
