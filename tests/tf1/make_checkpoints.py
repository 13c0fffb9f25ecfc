"""Writes checkpoints.zip, the tests' real TensorFlow files. Run it under TensorFlow 1.15.

Most folders are tiny character models. expected.json has each one's loss on the start of text.txt, and
the SHA-256 of its variables that are not partitioned.
"""

import functools
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

cells, contrib, cudnn = tf.nn.rnn_cell, tf.contrib.rnn, tf.contrib.cudnn_rnn
TOKENS = list("\n abcdefghi")
IDS = np.random.RandomState(0).randint(0, len(TOKENS), 31)
V = len(TOKENS)
expected = {}


def save(session, name, form, **facts):
    os.mkdir(name)
    if form == "saved_model":
        tf.saved_model.simple_save(session, name, {"x": tf.constant(0)}, {"y": tf.constant(0)})
    else:
        saver = tf.train.Saver(write_version=1 if "v1" in form else 2, sharded="sharded" in form)
        saver.save(session, name + "/model.ckpt", write_meta_graph="bare" not in form)
    values = {v.op.name: v for v in tf.global_variables() if not v._save_slice_info}
    hashes = {}
    for key, variable in values.items():
        value = np.asarray(session.run(variable))
        raw = b"|".join(value.flat) if variable.dtype.base_dtype == tf.string else value.tobytes()
        hashes[key] = [list(value.shape), hashlib.sha256(raw).hexdigest()]
    expected[name] = dict(facts, hashes=hashes)


def model(name, cell, layers=2, width=4, head="plain", form="v2", optimizer=None, static=False, **scope):
    extra = {place: scope.pop(place, tf.identity) for place in ("on_input", "on_output", "on_logits")}
    tf.reset_default_graph()
    tf.set_random_seed(0)
    with tf.variable_scope("lm", initializer=tf.random_uniform_initializer(-1, 1), **scope):
        ids = IDS[None, : 3 if static else -1]
        table = tf.get_variable("embedding", [V, width]) if width else tf.eye(V)
        x = extra["on_input"](tf.nn.embedding_lookup(table, ids, "div" if "v1" in form else "mod"))
        stack = cells.MultiRNNCell([cell() for _ in range(layers)]) if layers else cell()
        if static:
            y = tf.concat(tf.nn.static_rnn(stack, tf.unstack(x, axis=1), dtype=tf.float32)[0], 0)
        else:
            y = tf.nn.dynamic_rnn(stack, x, dtype=tf.float32)[0][0]
        y, units = extra["on_output"](y), int(y.shape[-1])
        if head == "dense":
            logits = tf.layers.dense(y, V)
        elif head == "nameless":
            logits = y @ tf.Variable(tf.random_normal([units, V])) + tf.Variable(tf.random_normal([V]))
        else:
            shape = [units, V] if head == "plain" else [V, units]
            weights = table if head == "tied" else tf.get_variable("softmax_w", shape)
            logits = tf.matmul(y, weights, transpose_b=head != "plain") + tf.get_variable("softmax_b", [V])
    loss = tf.losses.sparse_softmax_cross_entropy(IDS[1 : ids.size + 1], extra["on_logits"](logits))
    step = optimizer.minimize(loss, tf.train.get_or_create_global_step()) if optimizer else tf.no_op()
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(step)
        facts = {"loss": float(session.run(loss)), "predictions": ids.size}
        save(session, name, form, **facts)


def types(name, form):
    tf.reset_default_graph()
    numbers = np.random.RandomState(0).uniform(-100, 100, (2, 3))
    for dtype in ["f2", "f4", "f8", "i1", "u1", "i2", "i4", "i8", "bool", "c8", "c16"]:
        tf.Variable(numbers.astype(dtype), name=dtype)
    tf.Variable([b"a", b"", b"x" * 300], name="strings")
    tf.Variable(np.zeros((0, 3)), name="empty")

    def fill(shape, dtype, partition_info):
        return tf.slice(np.arange(400, dtype="float32").reshape(2, 200), partition_info.var_offset, shape)

    tf.get_variable("columns", [2, 200], initializer=fill, partitioner=tf.fixed_size_partitioner(3, axis=1))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        save(session, name, form)


def segmenter():
    """For the example in docs/tensorflow.md. Each direction's kernels hold one number, which packs well."""
    tf.reset_default_graph()
    pair = [cells.GRUCell(128, kernel_initializer=tf.constant_initializer(value)) for value in (0.25, 0.5)]
    tf.nn.bidirectional_dynamic_rnn(*pair, tf.zeros([1, 1, 128]), dtype=tf.float32)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        save(session, "segmenter", "bare v2")


def dropout(x):
    return tf.nn.dropout(x, tf.placeholder_with_default(1.0, []))


def dropped(cell):
    keep = tf.placeholder_with_default(1.0, [])
    return cells.DropoutWrapper(cell, keep, keep, variational_recurrent=True, input_size=4, dtype=tf.float32)


target = Path(__file__).absolute().with_name("checkpoints")
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    types("types_v1", "bare v1")
    types("types_v2", "bare v2")
    segmenter()
    adam, own = tf.train.AdamOptimizer(), tf.train.MomentumOptimizer(0.1, 0.9, name="Mine")
    thirds = tf.fixed_size_partitioner(3)
    full = {"use_peepholes": True, "num_proj": 3, "cell_clip": 0.3, "proj_clip": 0.1, "forget_bias": 2.0}
    model("one_hot", lambda: cells.BasicLSTMCell(5), width=0, head="nameless", optimizer=adam)
    model("no_graph", lambda: cells.BasicLSTMCell(5), form="bare v1")
    model("square", lambda: cells.BasicLSTMCell(V, 0.25), layers=1, width=V, static=True)
    model("tied", lambda: cells.LSTMCell(4), layers=11, head="tied", form="bare v2")
    model("projected", lambda: cells.LSTMCell(5, **full), head="transposed", use_resource=True)
    model("block", lambda: contrib.LSTMBlockCell(5, cell_clip=0.3, use_peephole=True), form="saved_model")
    model("layer_norm", lambda: contrib.LayerNormBasicLSTMCell(5, forget_bias=0.7), layers=1)
    model("partitioned", lambda: cells.LSTMCell(5), form="sharded v2", partitioner=thirds)
    model("partitioned_v1", lambda: cells.LSTMCell(5, forget_bias=0.0), form="sharded v1", partitioner=thirds)
    model("tied_mod", lambda: cells.GRUCell(4), layers=1, head="tied", partitioner=thirds)
    model("cudnn_lstm", lambda: cudnn.CudnnCompatibleLSTMCell(5), form="bare v2")
    model("cudnn_gru", lambda: cudnn.CudnnCompatibleGRUCell(5))
    model("gru", lambda: cells.DropoutWrapper(cells.GRUCell(5), 1.0, 1.0))
    model("gru_block", lambda: contrib.GRUBlockCell(5), form="bare v2")
    model("relu", lambda: cells.BasicRNNCell(5, tf.nn.relu), layers=0, head="dense", optimizer=own)
    model("renamed", lambda: cells.LSTMCell(5, name="mine"), layers=0)
    model("shared", functools.lru_cache()(lambda: cells.BasicLSTMCell(4)), layers=3, static=True)
    model("shared_gru", functools.lru_cache()(lambda: cells.DropoutWrapper(cells.GRUCell(4))))
    model("shared_bare", functools.lru_cache()(lambda: cells.GRUCell(4)), form="bare v2")
    model("residual", lambda: cells.ResidualWrapper(cells.GRUCell(4)), layers=1)
    model("softsign", lambda: cells.BasicLSTMCell(5, activation=tf.nn.softsign), layers=1)
    model("residual_dropout", lambda: cells.ResidualWrapper(dropped(cells.GRUCell(4))))
    model("dropout", lambda: dropped(cells.GRUCell(4)), on_input=dropout, on_output=dropout)
    model("scaled", lambda: cells.GRUCell(4), layers=1, on_input=lambda x: dropout(x * 2))
    model("squashed", lambda: cells.GRUCell(4), layers=1, static=True, on_output=tf.tanh)
    model("rectified", lambda: cells.GRUCell(4), layers=1, on_logits=tf.nn.relu)
    Path("text.txt").write_text("".join(TOKENS[i] for i in IDS))
    Path("vocab.json").write_text(json.dumps(TOKENS))
    Path("expected.json").write_text(json.dumps(expected))
    shutil.make_archive(str(target), "zip")
