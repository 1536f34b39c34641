"""An HTTP client for a review server. It sends paths and headers exactly as given."""

import json
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np


class Client:
    def __init__(self, url):
        _, self.host, self.prefix, *_ = urlsplit(url)

    def send_request(self, path, body=None, headers=None, method=None):
        """Return the status, the headers and the body. A relative `path` follows the token."""
        connection = HTTPConnection(self.host, timeout=60)
        try:
            path = path if path.startswith("/") else self.prefix + path
            connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.headers, response.read()
        finally:
            connection.close()

    def get_bytes(self, path):
        status, _, body = self.send_request(path)
        assert status == 200, body
        return body

    def get_json(self, path):
        return json.loads(self.get_bytes(path))

    def list_cases(self):
        return {summary["name"]: summary for summary in self.get_json("api/cases")}

    def open_case(self, name):
        return self.get_json(f"api/cases/{self.list_cases()[name]['id']}")

    def read_layer(self, case, layer):
        """Return a whole layer on the display axes."""
        path = f"api/cases/{case['summary']['id']}/layers/{layer}/0"
        contents = b"".join(self.get_bytes(f"{path}/{index}") for index in range(case["shape"][0]))
        return np.frombuffer(contents, np.float32 if layer == "scan" else np.uint8).reshape(case["shape"])

    def save_case(self, case, status, headers=None, **fields):
        """Save on top of the opened `case`, and return the HTTP status and the reply."""
        body = {
            "base_revision": case["revision"],
            "result_key": case["result_key"],
            "status": status,
            "reader": "Reader 1",
            "runs": [],
        }
        http_status, _, reply = self.send_request(
            f"api/cases/{case['summary']['id']}/revisions",
            json.dumps(body | fields),
            {"Content-Type": "application/json"} | (headers or {}),
        )
        return http_status, json.loads(reply)


def decode_mask(case):
    """Return the class indices of an opened case on the display axes."""
    mask = np.zeros(case["shape"], np.uint8)
    for start, length, class_index in np.reshape(case["runs"], (-1, 3)):
        mask.flat[start : start + length] = class_index
    return mask
