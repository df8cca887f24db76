# yaml-language-server: $schema=../schemas/job.json
#
# Launches a batch job for each dispatch.
#
#   drover apply -f manifests/parameterized.yaml
#   echo "How are you?" | drover dispatch greet --meta name=world --payload - --idempotency-key first --wait
#   drover logs greet-...         # the name that dispatch has printed
apiVersion: drover.dev/v1
kind: Job
metadata:
  name: greet
spec:
  type: batch
  parameterized:
    metaRequired: [name]
    metaOptional: [greeting]
  groups:
    - name: main
      tasks:
        - name: main
          driver: raw_exec
          dispatchPayload: {file: letter.txt}
          env:
            DROVER_META_greeting: Hello    # the default
          config:
            command: sh
            args:
              - -c
              - |
                echo "$DROVER_META_greeting, $DROVER_META_name."
                cat local/letter.txt
          resources: {cpu: 10m, memory: 16Mi}
