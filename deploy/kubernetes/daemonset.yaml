# The Helm chart's pod, with Events off. docs/kubernetes.md gives the reason for each privilege and mount.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-cgroup-reconciler
  labels:
    app.kubernetes.io/name: gpu-cgroup-reconciler
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpu-cgroup-reconciler
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpu-cgroup-reconciler
    spec:
      serviceAccountName: gpu-cgroup-reconciler
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: system-node-critical
      hostPID: true
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      containers:
        - name: reconciler
          image: gpu-cgroup-reconciler
          args: [run]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # Where NVIDIA's runtime is the default, this keeps it from handing the pod a GPU or needing a driver.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          ports:
            - name: metrics
              containerPort: 19195
          securityContext:
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, NET_ADMIN, DAC_READ_SEARCH, SYS_PTRACE, SYS_RESOURCE, KILL]
            seccompProfile:
              type: RuntimeDefault
            # The runtimes' default profile forbids D-Bus, and looking at unconfined processes.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
            limits:
              # A whole CPU, because throttling the daemon makes a container's outage longer.
              cpu: "1"
              memory: 256Mi
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/gpu-cgroup-reconciler, readOnly: true}
            - {name: port-credentials, mountPath: /port-credentials, readOnly: true}
            - {name: cgroup, mountPath: /host/sys/fs/cgroup}
            - {name: history, mountPath: /host/var/lib/gpu-cgroup-reconciler}
            # Without propagation the pod would pin the mounts of containers that are gone.
            - {name: run, mountPath: /host/run, readOnly: true, mountPropagation: HostToContainer}
            - {name: dev, mountPath: /host/dev, readOnly: true}
            - {name: usr, mountPath: /host/usr, readOnly: true}
            - {name: etc, mountPath: /host/etc, readOnly: true}
            - {name: checkpoint, mountPath: /host/var/lib/kubelet/device-plugins, readOnly: true}
      volumes:
        - name: config
          configMap: {name: gpu-cgroup-reconciler}
        # Until you create this Secret the pod repairs, and its port answers only probes.
        - name: port-credentials
          projected:
            defaultMode: 256  # 0400
            sources:
              - secret:
                  name: gpu-cgroup-reconciler-token
                  optional: true
                  items: [{key: token, path: token}]
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        # On the node, so that the incident history outlives the pod.
        - name: history
          hostPath: {path: /var/lib/gpu-cgroup-reconciler, type: DirectoryOrCreate}
        # All of /run, because a socket mounted alone goes stale when its server restarts.
        - name: run
          hostPath: {path: /run, type: Directory}
        - name: dev
          hostPath: {path: /dev, type: Directory}
        # All of /usr and /etc, because NVIDIA's directories there may appear later, and must not be created.
        - name: usr
          hostPath: {path: /usr, type: Directory}
        - name: etc
          hostPath: {path: /etc, type: Directory}
        - name: checkpoint
          hostPath: {path: /var/lib/kubelet/device-plugins, type: DirectoryOrCreate}
