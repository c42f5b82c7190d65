"""A stand-in for Google Cloud Storage on 127.0.0.1: the part of its JSON API that gcsfs and TensorStore use.

It follows https://cloud.google.com/storage/docs/json_api/v1. Like the real service, it has no folders, honours
generation preconditions, and publishes an upload only when its last byte has come.
"""

import base64
import dataclasses
import datetime
import hashlib
import http.server
import itertools
import json
import re
import threading
import time
import urllib.parse

import google_crc32c

PAGE = 50  # names in a listing, so that clients must follow the page tokens
TOKEN = "token-of-the-service-account"


@dataclasses.dataclass
class Object:
    content: bytes
    resource: dict


@dataclasses.dataclass
class Bucket:
    """A bucket's objects and rules. `url` is gs://NAME."""

    name: str
    objects: dict[str, Object] = dataclasses.field(default_factory=dict)
    is_private: bool = False  # only TOKEN may use it
    is_read_only: bool = False
    writes: list[tuple[str, float]] = dataclasses.field(default_factory=list)  # name and time
    downloads: list[tuple[str, int]] = dataclasses.field(default_factory=list)  # name and bytes
    writable: threading.Event = dataclasses.field(default_factory=threading.Event)  # clear it to stall uploads

    def __post_init__(self):
        self.writable.set()

    @property
    def url(self):
        return f"gs://{self.name}"

    def put(self, name, content):
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        resource = {
            "kind": "storage#object",
            "bucket": self.name,
            "name": name,
            "size": str(len(content)),
            "generation": str(time.time_ns() // 1000),
            "metageneration": "1",
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            "crc32c": base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode(),
            "timeCreated": now,
            "updated": now,
        }
        self.objects[name] = Object(content, resource)
        self.writes.append((name, time.monotonic()))
        return resource

    def get(self, name):
        return self.objects[name].content


class Refusal(Exception):
    """An HTTP status and its message."""


class Emulator(http.server.ThreadingHTTPServer):
    """The server. It also plays a cloud VM's metadata server, which hands out TOKEN."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.buckets = {}
        self.uploads = {}
        self.metadata_requests = []
        self.lock = threading.Lock()
        self.numbers = itertools.count()

    def new_bucket(self):
        bucket = Bucket(f"bucket-{next(self.numbers)}")
        self.buckets[bucket.name] = bucket
        return bucket

    def environment(self, empty_folder):
        """The variables that send every client here, and end every search for credentials here."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{self.address}",  # gcsfs and google-cloud-storage
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.address}",
            "TENSORSTORE_GCS_BACKEND": "gcs",  # Orbax would ask Google over gRPC what kind of bucket this is
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": TOKEN,  # TensorStore looks no further
            "GOOGLE_APPLICATION_CREDENTIALS": "",
            "CLOUDSDK_CONFIG": str(empty_folder),
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_HOST": self.address,
            "GCE_METADATA_ROOT": self.address,
            "GCE_METADATA_IP": self.address,
            "no_proxy": "127.0.0.1",
        }

    def handle_error(self, request, client_address):
        """A killed client breaks its connections, which is no news."""


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length)
        if len(self.body) < length:
            return
        try:
            status, content, headers = self.route(url.path)
        except Refusal as refusal:
            status, message = refusal.args
            content = {"error": {"code": status, "message": message}} if status != 304 else b""
            headers = {}
        if isinstance(content, dict):
            content = json.dumps(content).encode()
            headers["Content-Type"] = "application/json"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def route(self, path):
        match = re.fullmatch(r"(/upload|/download)?/storage/v1/b/([^/]+)/?(.*)", path)
        if not match:
            return self.describe_machine(path)
        service, bucket_name, rest = match.groups()
        self.bucket = self.server.buckets.get(bucket_name)
        self.authorize()
        if service == "/upload":
            self.bucket.writable.wait()
        with self.server.lock:
            match self.command, service, [urllib.parse.unquote(part) for part in rest.split("/")]:
                case _, "/upload", _:
                    return self.upload()
                case "GET", None, [""]:
                    return 200, {"kind": "storage#bucket", "name": bucket_name}, {}
                case "GET", None, ["o"]:
                    return 200, self.listing(), {}
                case "GET", _, ["o", name]:
                    return self.read(name)
                case "DELETE", None, ["o", name]:
                    self.find(name)
                    del self.bucket.objects[name]
                    return 204, b"", {}
                case "POST", None, ["o", name, "moveTo", "o", new_name]:
                    resource = self.bucket.put(new_name, self.find(name).content)
                    del self.bucket.objects[name]
                    return 200, resource, {}
        raise Refusal(400, f"The emulator does not serve {self.command} {path}")

    def authorize(self):
        if not self.bucket:
            raise Refusal(404, "The specified bucket does not exist.")
        if self.bucket.is_private and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise Refusal(401, "Anonymous caller does not have storage.objects.list access to the bucket.")
        if self.bucket.is_read_only and self.command != "GET":
            raise Refusal(403, "The caller does not have storage.objects.create access to the object.")

    def check_generation(self, name, query):
        """Generation 0 stands for an object that does not exist."""
        found = self.bucket.objects.get(name)
        generation = found.resource["generation"] if found else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")
        if query.get("ifGenerationNotMatch") == generation:
            raise Refusal(304, "Not modified")

    def find(self, name):
        found = self.bucket.objects.get(name)
        if not found or self.query.get("generation") not in (None, found.resource["generation"]):
            raise Refusal(404, f"No such object: {self.bucket.name}/{name}")
        self.check_generation(name, self.query)
        return found

    def listing(self):
        prefix = self.query.get("prefix", "")
        delimiter = self.query.get("delimiter")
        first = self.query.get("startOffset", "")
        end = self.query.get("endOffset")
        entries = {}  # an object's resource, or None for a prefix that stands for several
        for name, found in self.bucket.objects.items():
            if name.startswith(prefix) and name >= first and (end is None or name < end):
                if delimiter and delimiter in name[len(prefix) :]:
                    entries[name[: name.index(delimiter, len(prefix)) + 1]] = None
                else:
                    entries[name] = found.resource
        names = sorted(name for name in entries if name > self.query.get("pageToken", ""))
        page = names[: min(PAGE, int(self.query.get("maxResults", PAGE)))]
        fields = {
            "kind": "storage#objects",
            "items": [entries[name] for name in page if entries[name]],
            "prefixes": [name for name in page if not entries[name]],
            "nextPageToken": page[-1] if len(page) < len(names) else None,
        }
        return {field: value for field, value in fields.items() if value}

    def read(self, name):
        found = self.find(name)
        if self.query.get("alt") != "media":
            return 200, found.resource, {}
        content = found.content
        headers = {f"x-goog-{field}": found.resource[field] for field in ("generation", "metageneration")}
        status = 200
        if wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            size = len(content)
            start = int(wanted[1]) if wanted[1] else max(0, size - int(wanted[2]))
            stop = min(size, int(wanted[2]) + 1) if wanted[1] and wanted[2] else size
            if start >= size:
                raise Refusal(416, "The requested range cannot be satisfied.")
            content = content[start:stop]
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
            status = 206
        self.bucket.downloads.append((name, len(content)))
        return status, content, headers

    def upload(self):
        if "upload_id" in self.query:
            return self.continue_upload(self.query["upload_id"])
        if self.query["uploadType"] == "media":
            return self.publish(self.query["name"], self.body, self.query)
        if self.query["uploadType"] == "multipart":
            boundary = re.search(r'boundary="?([^";]+)', self.headers["Content-Type"])[1].encode()
            parts = re.split(rb"(?:^|\n)--" + re.escape(boundary), self.body)[1:3]
            resource, content = (re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in parts)
            return self.publish(json.loads(resource)["name"], content, self.query)
        upload_id = str(next(self.server.numbers))
        name = self.query.get("name") or json.loads(self.body)["name"]
        self.server.uploads[upload_id] = name, bytearray(), self.query
        location = f"http://{self.server.address}/upload/storage/v1/b/{self.bucket.name}/o?upload_id={upload_id}"
        return 200, b"", {"Location": location}

    def continue_upload(self, upload_id):
        name, content, query = self.server.uploads[upload_id]
        if self.command == "DELETE":
            del self.server.uploads[upload_id]
            return 499, b"", {}
        start, total = re.fullmatch(r"bytes (?:(\d+)--?\d+|\*)/(\d+|\*)", self.headers["Content-Range"]).groups()
        if start:
            content[int(start) :] = self.body
        if total != str(len(content)):
            return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
        del self.server.uploads[upload_id]
        return self.publish(name, bytes(content), query)

    def publish(self, name, content, query):
        self.check_generation(name, query)
        return 200, self.bucket.put(name, content), {}

    def describe_machine(self, path):
        self.server.metadata_requests.append(path)
        if path.endswith("/token"):
            content = {"access_token": TOKEN, "expires_in": 3600, "token_type": "Bearer"}
        elif "/service-accounts/" in path:
            content = {"email": "default", "scopes": []}
        else:
            content = b"project" if path.endswith("/project-id") else b""
        return 200, content, {"Metadata-Flavor": "Google", "Content-Type": "application/text"}
