from common.training.main import main
from tests.numpy_impl.engine import ENGINE

if __name__ == "__main__":
    main(ENGINE)
