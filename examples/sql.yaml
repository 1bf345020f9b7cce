# Answers a question with SQL. Try: "How many orders have total over 100?"
apiVersion: lorafleet.dev/v1alpha1
kind: LoraAdapter
metadata:
  name: sql
spec:
  source:
    uri: ./adapters/sql
