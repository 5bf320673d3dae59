"""A real kube-apiserver and its etcd on loopback. There is no kubelet, so no pod runs."""

import json
import secrets
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from http.client import HTTPSConnection

from tests.support import free_port, program, wait_for


class ApiServer:
    def __init__(self, port, certificate, token):
        self.port, self._certificate, self._token = port, certificate, token

    def request(self, method, path, body=None):
        """The status and text of the answer."""
        context = ssl.create_default_context(cafile=self._certificate)
        connection = HTTPSConnection("127.0.0.1", self.port, context=context, timeout=30)
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        try:
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def create(self, namespace, resource):
        """Create the resource. An unknown field is an error."""
        version = resource["apiVersion"]
        root = f"/apis/{version}" if "/" in version else f"/api/{version}"
        scope = f"/namespaces/{namespace}" if namespace else ""
        kind = resource["kind"].lower()
        path = f"{root}{scope}/{kind}{'e' * kind.endswith('s')}s?fieldValidation=Strict"
        return self.request("POST", path, resource)

    def mount_account(self, namespace, name, folder):
        """Write the files that a pod of this service account finds."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
        token = json.loads(self.request("POST", path, {"spec": {}})[1])["status"]["token"]
        (folder / "token").write_text(token)
        (folder / "ca.crt").write_text(self._certificate.read_text())

    def namespace(self, level):
        """A new namespace that enforces a Pod Security level."""
        name = f"test-{secrets.token_hex(4)}"
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": level}}
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
        self.create("", {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        status, text = self.create(name, account)
        assert status == 201, text
        return name


@contextmanager
def api_server(home):
    certificate, key, token = home / "cert.pem", home / "key.pem", secrets.token_hex(16)
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    (home / "tokens.csv").write_text(f"{token},test,1,system:masters\n")
    port = free_port()
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = [
        program("etcd"),
        f"--data-dir={home / 'etcd'}",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ]
    apiserver = [
        program("kube-apiserver"),
        f"--etcd-servers={clients}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # which would refuse a loopback address
        f"--secure-port={port}",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={home / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        "--service-account-issuer=test",
        f"--service-account-key-file={certificate}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    server = ApiServer(port, certificate, token)
    with ExitStack() as stack:
        log = stack.enter_context(open(home / "log", "wb"))
        processes = []
        for command in (etcd, apiserver):
            processes.append(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)))
            stack.callback(processes[-1].kill)

        def ready():
            assert all(p.poll() is None for p in processes), (home / "log").read_text()[-3000:]
            try:
                return server.request("GET", "/readyz")[0] == 200
            except OSError:
                return False

        wait_for(ready, "kube-apiserver to start")
        yield server
