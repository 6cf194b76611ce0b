import base64
import json
import pickle
import subprocess
import threading
import time
from dataclasses import replace
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

import dask_hpcmem as hm
from dask_hpcmem.azure.api.credentials import resolve
from dask_hpcmem.azure.api.masking import mask
from dask_hpcmem.azure.api.sdk import identity
from dask_hpcmem.azure.api.service import Service
from dask_hpcmem.azure.api.storage import Storage
from dask_hpcmem.azure.errors import AzureError, CredentialsError
from dask_hpcmem.emulators.azure.identity import TokenCredential, write_certificate
from dask_hpcmem.errors import BadOption
from tests.azure.support import keys_of
from tests.support import need_program

pytestmark = pytest.mark.usefixtures("no_account")

URL = "https://lab.westeurope.batch.azure.com"
KEY, STORAGE_KEY = (base64.b64encode(bytes([n]) * 64).decode() for n in (7, 9))
STORAGE = f"DefaultEndpointsProtocol=https;AccountName=labstore;AccountKey={STORAGE_KEY}"
GROUP = "/subscriptions/0/resourceGroups/lab/providers"
BATCH_ID = f"{GROUP}/Microsoft.Batch/batchAccounts/lab"
STORAGE_ID = f"{GROUP}/Microsoft.Storage/storageAccounts/labstore"

SHARED_KEY = {
    "sharedKey": {
        "batchAccount": {"name": "lab", "key": KEY, "url": URL},
        "storageAccount": {"name": "labstore", "key": STORAGE_KEY, "endpointSuffix": ""},
    },
    "githubAuthenticationToken": "",
    "dockerAuthentication": {"username": "", "password": "", "registry": ""},
}
SERVICE_PRINCIPAL = {
    "servicePrincipal": {
        "tenantId": "00000000-0000-0000-0000-000000000000",
        "clientId": "11111111-1111-1111-1111-111111111111",
        "credential": "the principal's secret",
        "batchAccountResourceId": BATCH_ID,
        "storageAccountResourceId": STORAGE_ID,
        "storageEndpointSuffix": "core.windows.net",
    }
}
CLEAN = json.dumps(SHARED_KEY, indent=2)


def essence(credentials):
    storage = Storage(credentials).blobs
    batch = credentials.endpoint, credentials.account, credentials.key.reveal()
    return *batch, storage.url, storage.credential.account_key


LAB = (URL, "lab", KEY, "https://labstore.blob.core.windows.net/", STORAGE_KEY)


def test_a_shared_key_comes_from_arguments_or_from_azures_own_variables(monkeypatch):
    assert essence(hm.AzureCredentials(endpoint=URL, key=KEY, storage=STORAGE)) == LAB

    monkeypatch.setenv("AZURE_BATCH_ENDPOINT", "lab.westeurope.batch.azure.com/")  # as the portal
    monkeypatch.setenv("AZURE_BATCH_ACCESS_KEY", f'"{KEY}"\r\n')
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "labstore")
    monkeypatch.setenv("AZURE_STORAGE_KEY", STORAGE_KEY)
    assert essence(resolve(None)) == LAB
    assert hm.AzureCredentials(account="other").account == "other"


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"endpoint": None}, "Set AZURE_BATCH_ENDPOINT"),
        ({"endpoint": KEY}, "must be a URL"),
        ({"endpoint": BATCH_ID}, "must be the account's URL"),
        ({"key": None}, "Set AZURE_BATCH_ACCESS_KEY"),
        ({"key": KEY[:-3]}, "not base64"),
        ({"storage": None}, "Set AZURE_STORAGE_CONNECTION_STRING"),
        ({"storage": STORAGE_KEY}, "that has an AccountKey"),
        ({"storage": f"AccountKey={STORAGE_KEY}"}, "is malformed"),
        ({"storage": STORAGE[:-3]}, "is malformed"),
        ({"cloud": "AzureGermany"}, "no cloud called"),
        ({"credential": KEY}, "azure-identity credential"),
        ({"endpoint": "http://127.0.0.1:1", "credential": TokenCredential("t")}, "without https"),
    ],
)
def test_a_mistake_is_named_without_quoting_a_key(changes, advice):
    with pytest.raises(CredentialsError, match=advice) as caught:
        Storage(hm.AzureCredentials(**{"endpoint": URL, "key": KEY, "storage": STORAGE, **changes}))
    assert KEY[:20] not in str(caught.value)
    assert STORAGE_KEY[:20] not in str(caught.value)


@pytest.mark.parametrize("given", [KEY, STORAGE, CLEAN, 42], ids=["key", "string", "json", "int"])
def test_what_is_given_in_place_of_a_files_name_is_not_repeated(given):
    with pytest.raises(CredentialsError, match="credentials= takes") as caught:
        resolve(given)
    assert "=" not in str(caught.value).replace("credentials=", "")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("{", "{ // Ana's, café\n", 1).encode("cp1252"),
        CLEAN.replace('"\n', '",\n').encode(),
        CLEAN.replace(f'"{KEY}"', f'[" {KEY} "]').encode(),
        CLEAN.replace("batchAccount", "BatchAccount").encode(),
        json.dumps(SHARED_KEY["sharedKey"]).encode(),
    ],
    ids=["clean", "notepad", "powershell", "comment", "commas", "r", "capitals", "early"],
)
@pytest.mark.filterwarnings("error::dask_hpcmem.HpcMemWarning")
def test_a_credentials_file_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "credentials.json").write_bytes(content)
    assert essence(resolve(tmp_path / "credentials.json")) == LAB


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (None, "cannot be read: No such file"),
        ("", "is empty"),
        (CLEAN[:150], "is not JSON: .* line 5"),
        ("[" * 100_000, "nested too deeply"),
        ("x" * 2**21, "over 1 MiB"),
        ("[]", "one JSON object"),
        ('{"vmSize": "Standard_F2"}', "neither sharedKey"),
        (CLEAN.replace(URL, ""), "has no sharedKey.batchAccount.url"),
    ],
    ids=lambda value: value[:20] if value else "",
)
def test_a_bad_credentials_file_is_named_and_never_quoted(tmp_path, text, problem):
    path = tmp_path / "credentials.json"
    if text is not None:
        path.write_text(text)
    with pytest.raises(BadOption, match=problem) as caught:
        resolve(str(path))
    assert str(path) in str(caught.value)
    assert KEY[:20] not in str(caught.value)


def test_the_files_other_fields_are_used_or_said_to_have_no_meaning():
    extras = {
        "environment": "AzureChina",
        "githubAuthenticationToken": "ghp_0123456789",
        "dockerAuthentication": {"username": "ana", "password": "hunter22", "registry": "r.io"},
        "applicationInsights": {"applicationId": "a", "instrumentationKey": "instrument"},
        "colour": "red",
    }
    with pytest.warns(hm.HpcMemWarning) as warned:
        credentials = resolve({**SHARED_KEY, **extras})
    assert str(warned[0].message).splitlines()[1:] == [
        "  applicationInsights: nodes report their memory to the memnesia plugin instead",
        "  colour: not a known field",
    ]
    assert Storage(credentials).blobs.url == "https://labstore.blob.core.chinacloudapi.cn/"
    assert credentials.github_token.reveal() == "ghp_0123456789"
    assert repr(credentials.registry) == "Registry('r.io', 'ana', ***)"


def test_a_service_principal_becomes_an_azure_identity_credential():
    credentials = resolve(SERVICE_PRINCIPAL)
    assert isinstance(credentials.credential, identity.ClientSecretCredential)
    assert (credentials.endpoint, credentials.account, credentials.key) == (BATCH_ID, "lab", None)


def test_keys_are_in_no_repr_and_cannot_be_pickled():
    credentials = hm.AzureCredentials(
        endpoint=URL, key=KEY, storage=STORAGE, registry=hm.Registry("r.io", "ana", KEY)
    )
    storage = Storage(credentials)
    holders = [credentials, credentials.key, credentials.registry, Service(credentials), storage]
    for holder in [*holders, storage.container("abc")]:
        shown = repr(holder) + (repr(vars(holder)) if holder is credentials else "")
        assert KEY not in shown
        assert STORAGE_KEY not in shown
        with pytest.raises(CredentialsError, match="cannot be pickled"):
            pickle.dumps(holder)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("GET /c/b?sp=r&sig=abcdefghij%2Bklmnopqrstuvwxyz%3D&x=1", "GET /c/b?sp=r&sig=***&x=1"),
        (f"{STORAGE};Suffix=x", f"{STORAGE.partition('Key=')[0]}Key=***;Suffix=x"),
        ("git+https://ana:hunter22@host/r.git", "git+https://***@host/r.git"),
        ("mu=0 sig=1.5, and Bearer bonds", "mu=0 sig=1.5, and Bearer bonds"),
    ],
)
def test_secrets_are_masked_in_text_and_nothing_else_is(text, masked):
    assert mask(text) == masked


def test_a_bare_token_credential_signs_in_to_the_account_of_the_variables(
    azure, entra, monkeypatch
):
    monkeypatch.setenv("AZURE_BATCH_ENDPOINT", azure.token_endpoint)
    service = Service(resolve(azure.token_credential))
    assert service.listing(service.batch.list_jobs) == []

    service = Service(resolve(TokenCredential("an expired token")))
    with pytest.raises(AzureError, match="AuthenticationFailed"):
        service.listing(service.batch.list_jobs)


def test_a_credential_that_gets_no_token_is_reported_in_its_own_words(azure, entra):
    class SignedOut:
        def get_token(self, *scopes, **options):
            raise identity.CredentialUnavailableError("Please run 'az login'")

    service = Service(hm.AzureCredentials(endpoint=azure.token_endpoint, credential=SignedOut()))
    with pytest.raises(AzureError, match="refused to list jobs: Please run 'az login'"):
        service.listing(service.batch.list_jobs)


def test_accounts_named_by_resource_id_are_looked_up_in_resource_manager(azure, entra):
    blobs = Storage(entra).blobs
    answers = {
        f"GET {BATCH_ID}": {"properties": {"accountEndpoint": azure.token_endpoint[8:]}},
        f"GET {STORAGE_ID}": {
            "name": blobs.account_name,
            "properties": {"primaryEndpoints": {"blob": blobs.url}},
        },
        f"POST {STORAGE_ID}/listKeys": {"keys": [{"value": keys_of(azure)[1]}]},
    }

    class ResourceManager(BaseHTTPRequestHandler):
        def do_GET(self):
            signed = self.headers["Authorization"] == f"Bearer {entra.credential.get_token().token}"
            answer = answers[f"{self.command} {self.path.partition('?')[0]}"]
            self.send_response(200 if signed else 401)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), ResourceManager) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        cloud = replace(entra.cloud, management=f"http://127.0.0.1:{server.server_port}")
        credentials = hm.AzureCredentials(
            endpoint=BATCH_ID, storage=STORAGE_ID, credential=entra.credential, cloud=cloud
        )
        service, storage = Service(credentials), Storage(credentials)
        server.shutdown()
    assert service.listing(service.batch.list_jobs) == []
    assert storage.containers() == {}


@pytest.fixture
def entra_storage(tmp_path, monkeypatch):
    """An Azurite that takes tokens, whose claims it checks but not their signature."""
    azurite = need_program("azurite-blob", remedy="npm install --global azurite")
    certificate = tmp_path / "azurite.pem"
    key = write_certificate(certificate)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    command = [azurite, "--blobHost", "127.0.0.1", "--blobPort", "0", "--oauth", "basic"]
    command += ["--cert", certificate, "--key", key, "--inMemoryPersistence", "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    now = int(time.time())
    claims = {"aud": "https://storage.azure.com", "iss": "https://sts.windows.net/lab/"}
    claims |= {"iat": now, "nbf": now, "exp": now + 3600, "oid": "ana", "tid": "lab"}
    parts = (json.dumps(part).encode() for part in ({"alg": "HS256", "typ": "JWT"}, claims, "x"))
    token = ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if "listens on" in line).split()[-1]
            credentials = hm.AzureCredentials(
                endpoint=URL, storage=f"{url}/devstoreaccount1", credential=TokenCredential(token)
            )
            yield Storage(credentials)
        finally:
            server.kill()


@pytest.mark.slow
def test_with_only_a_token_links_are_signed_by_delegation_for_under_a_week(entra_storage):
    container = entra_storage.container("trial")
    container.create({})
    container.put("note", b"hello")
    link = container.resource_file("note", timedelta(days=6)).http_url
    # The link is not followed: Azurite 3.35 predates the way in which the SDK now signs these.
    terms = dict(parse_qsl(urlsplit(link).query))
    assert (terms["skoid"], terms["sp"]) == ("ana", "r")
    assert terms["skt"] <= terms["st"] < terms["se"] <= terms["ske"]
    assert container.get("note") == b"hello"

    with pytest.raises(BadOption, match="last under 7 days"):
        container.resource_file("note", timedelta(days=10))
