apiVersion: rankwise.dev/v1
kind: TrainingJob
metadata:
  name: from-image
spec:
  nodes: 2
  procsPerNode: 2
  image: localhost/rankwise/example:0.1.0
  command: [python, train.py]
