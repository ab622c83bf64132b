TOOLS ?= build/tools

.PHONY: test-chart

test-chart: venv ## Test the Helm chart on a real Kubernetes API server
	@scripts/conda-tools $(TOOLS) helm=kubernetes-helm kubectl=kubernetes-client etcd=etcd openssl=openssl \
		kube-apiserver=kubernetes-server kube-controller-manager=kubernetes-server kube-scheduler=kubernetes-server
	PATH="$(abspath $(TOOLS))/bin:$$PATH" $(BIN)/pytest -m chart tests/chart
