apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gpu-cgroup-reconciler

resources:
  - namespace.yaml
  - serviceaccount.yaml
  - daemonset.yaml

# The generated name holds a hash, so a changed config replaces the pods.
configMapGenerator:
  - name: gpu-cgroup-reconciler
    files:
      - reconciler.toml

# No image is published. Build deploy/Containerfile, push it, and add its name here as newName.
images:
  - name: gpu-cgroup-reconciler
    newTag: 0.3.0
