extends: mini-domainnet/classes
