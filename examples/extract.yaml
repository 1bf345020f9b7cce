# Turns a sentence about a person into JSON. Try: "Maria is a 34-year-old pilot from Lima."
apiVersion: lorafleet.dev/v1alpha1
kind: LoraAdapter
metadata:
  name: extract
spec:
  source:
    uri: ./adapters/extract
