# What a release is given to store, before its data is recorded: some of every kind that users write.
apiVersion: v1
kind: Namespace
metadata: {name: team, labels: {tier: gold}}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: share, namespace: team}
spec: {hard: {cpu: "2"}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: robot}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: reader}
rules: [{apiGroups: [""], resources: [configmaps], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: reader}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: reader}
subjects: [{kind: ServiceAccount, name: robot}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: app}
data: {greeting: grüß dich}
---
apiVersion: v1
kind: Secret
metadata: {name: db}
stringData: {password: made-up-value}
---
apiVersion: drover.dev/v1
kind: Volume
metadata: {name: data}
spec: {type: host, accessMode: single-node-multi-writer}
---
apiVersion: drover.dev/v1
kind: Job
metadata: {name: web}
spec:
  groups:
    - name: main
      update: {minHealthyTime: 100ms}
      ephemeralDisk: {sticky: true}
      ports: [{name: http}]
      services: [{name: web, port: http}]
      volumes: [{name: data, source: data}]
      tasks:
        - name: prepare
          driver: raw_exec
          lifecycle: {hook: prestart}
          config: {command: "true"}
        - name: main
          driver: raw_exec
          env:
            RELEASE: first
            PASSWORD: {secretKeyRef: {name: db, key: password}}
          templates: [{destination: local/greeting, data: '{{ key "app/greeting" }}'}]
          volumeMounts: [{volume: data, destination: data}]
          config:
            command: sh
            args: [-c, 'echo "web $RELEASE $PASSWORD $(cat local/greeting)" >> data/journal; exec sleep 600']
---
apiVersion: drover.dev/v1
kind: Job
metadata: {name: done}
spec:
  type: batch
  groups:
    - name: main
      volumes: [{name: data, source: data}]
      tasks:
        - name: main
          driver: raw_exec
          volumeMounts: [{volume: data, destination: data}]
          config: {command: sh, args: [-c, "echo done >> data/journal; echo its output"]}
---
apiVersion: drover.dev/v1
kind: Job
metadata: {name: failed}
spec:
  type: batch
  groups:
    - name: main
      restart: {attempts: 0}
      reschedule: {attempts: 0}
      tasks: [{name: main, driver: raw_exec, config: {command: sh, args: [-c, "echo its complaint >&2; exit 3"]}}]
---
apiVersion: drover.dev/v1
kind: Job
metadata: {name: greet}
spec:
  type: batch
  parameterized: {metaRequired: [name]}
  groups:
    - name: main
      volumes: [{name: data, source: data}]
      tasks:
        - name: main
          driver: raw_exec
          volumeMounts: [{volume: data, destination: data}]
          config: {command: sh, args: [-c, 'echo "greet ${DROVER_META_name}" >> data/journal']}
---
apiVersion: drover.dev/v1
kind: Job
metadata: {name: nightly}
spec:
  type: batch
  stop: true
  periodic: {cron: "0 3 * * *"}
  groups: [{name: main, tasks: [{name: main, driver: raw_exec, config: {command: "true"}}]}]
---
apiVersion: drover.dev/v1
kind: Job
metadata: {name: unplaced, namespace: team}
spec:
  groups:
    - name: main
      constraints: [{key: zone, operator: In, values: [nowhere]}]
      tasks: [{name: main, driver: raw_exec, config: {command: sleep, args: ["600"]}}]
