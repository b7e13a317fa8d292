extends: [common/dpc, domainnet-126/classes]
