apiVersion: v2
name: rankwise
description: An operator for multi-node PyTorch training
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
keywords: [pytorch, gpu, training]
