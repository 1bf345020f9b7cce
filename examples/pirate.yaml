# Talks like a pirate. Try: "What is the capital of France?"
apiVersion: lorafleet.dev/v1alpha1
kind: LoraAdapter
metadata:
  name: pirate
spec:
  source:
    uri: ./adapters/pirate
