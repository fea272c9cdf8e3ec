"""Imported once by the process that drivers are forked from, so that each of them starts in milliseconds."""

import gc
import importlib

import botocore.session

from reshard.storage.s3_connection import MODELS

importlib.import_module("reshard.api.convert")
importlib.import_module("reshard.storage.s3")
_session = botocore.session.Session()
_session.register_component("data_loader", MODELS)
_session.create_client("s3", "us-east-1", aws_access_key_id="unused", aws_secret_access_key="unused")  # sends nothing
gc.freeze()
