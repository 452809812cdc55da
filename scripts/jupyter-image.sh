#!/bin/sh
# Adds Jupyter to the Debian image that test-images.sh has built in the directory $1, and writes
# jupyter-docker.tar there. $2 is a pip. As in OpenSandbox's image, the variables say where Jupyter listens.
set -eu

out=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The image's Python is 3.11, whatever this machine's is.
"$2" install --quiet --no-warn-conflicts --root-user-action ignore --python-version 3.11 \
    --only-binary :all: --no-compile \
    --target "$scratch/layer/opt/jupyter" --constraint "$(dirname "$0")/../tests/sdk/requirements.txt" \
    jupyter-server ipykernel
cd "$scratch"
cat >layer/opt/jupyter/start <<'END'
#!/bin/sh
exec python3 -m jupyter_server --allow-root --ip=127.0.0.1 --port="$JUPYTER_PORT"
END
chmod -R a+rX layer
chmod a+x layer/opt/jupyter/start
tar --numeric-owner -C layer -cf layer.tar opt

cp -r "$out/layout" layout
umoci raw add-layer --image layout:debian layer.tar
umoci config --image layout:debian --config.env PYTHONPATH=/opt/jupyter --config.env JUPYTER_PORT=44771 \
    --config.env JUPYTER_HOST=http://127.0.0.1:44771 --config.env JUPYTER_TOKEN=jupyter-image-token
skopeo copy --quiet oci:layout:debian docker-archive:jupyter.tar:jupyter:latest
mv jupyter.tar "$out/jupyter-docker.tar"
